"""Runs jobs, and keeps their agents afterwards so that the next job finds its imports loaded."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rankrun._driver.session import Session
from rankrun._model.options import Options
from rankrun._model.plan import Plan

if TYPE_CHECKING:
    from rankrun._driver.job import Job
    from rankrun._driver.spec import JobSpec, Outcome

_pools: "weakref.WeakSet[RankPool]" = weakref.WeakSet()


class RankPool:
    """Gives each job an idle session, or else a new one. Any thread may use it, and so may a forked child.

    A session holds one template on each node. Jobs that would push each other's template out should
    therefore have different keys: a session serves only the key that it was made for.
    """

    def __init__(self) -> None:
        self.turn = threading.RLock()  # for callers whose threads are to run one job at a time
        self._lock = threading.RLock()
        self._sessions: dict[Session, Hashable] = {}  # with their keys
        self._reserved: set[Session] = set()
        _pools.add(self)

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prestart(self, options: Options, plan: Plan, key: Hashable = None) -> None:
        """Starts the next job's agent, if it is local, so that it boots while the caller writes the spec."""
        session = self._reserve(key)
        try:
            session.prestart(options, plan)
        finally:
            self._reserved.discard(session)

    def run(
        self, spec: "JobSpec", key: Hashable = None, *, follow: "Callable[[Job], object] | None" = None
    ) -> "Outcome":
        """Runs a job to its end. `follow` gets it once it has begun, and may talk to it.

        Whatever is raised, and wherever a Ctrl-C lands, the job does not outlast this call.
        """
        session = self._reserve(key)
        try:
            job = session.start(spec)
            if follow:
                follow(job)
            return job.wait()
        finally:
            if session.busy:
                session.close()
            self._reserved.discard(session)

    def start(self, spec: "JobSpec", key: Hashable = None) -> "Job":
        """Begins a job that outlasts this call. Its session is idle again once it has ended."""
        session = self._reserve(key)
        try:
            return session.start(spec)
        except BaseException:
            if session.busy:
                session.close()
            raise
        finally:
            self._reserved.discard(session)

    def close(self) -> None:
        """Ends all jobs and agents, and returns when they are gone. The pool can be used again."""
        with ExitStack() as closing:  # which goes on to the others if a Ctrl-C lands in one
            for session in list(self._sessions):
                closing.callback(session.close)

    def _reserve(self, key: Hashable) -> Session:
        with self._lock:
            fitting = (one for one, its_key in self._sessions.items() if its_key == key)
            session = next((one for one in fitting if not one.busy and one not in self._reserved), None)
            session = session or Session()
            self._sessions[session] = key
            self._reserved.add(session)
            return session

    def _disown(self) -> None:
        """Leaves the agents to the parent. Its other threads, which may hold the locks, were not copied."""
        for session in self._sessions:
            session.disown()
        self.turn, self._lock, self._reserved = threading.RLock(), threading.RLock(), set()


def _after_fork() -> None:
    for pool in _pools:
        pool._disown()


os.register_at_fork(after_in_child=_after_fork)
