"""Holds the driver's thread and its agents, which serve one job after another.

The thread keeps the heartbeats going between jobs, and keeps Ctrl-C out of the driver's state.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankrun._agent import resources
from rankrun._base.errors import StartError, UsageError, too_many_processes
from rankrun._driver.agent_pool import AgentPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._transport.table import is_all_local
from rankrun._wire.loop import Loop

if TYPE_CHECKING:
    from rankrun._driver.job import Job
    from rankrun._driver.spec import JobSpec


class Session:
    """Runs one job at a time. It opens when it is first needed, and again after `close`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._job: Job | None = None

    @property
    def busy(self) -> bool:
        return bool(self._job and not self._job.ended)

    def prestart(self, options: Options, plan: Plan) -> None:
        """Starts a local agent now, so that it boots while the caller works out the rest."""
        if is_all_local(plan) and not self._thread:
            _check_size(plan.world_size)
            self._open(lambda: self._agents.reach(plan.via, [plan.nodes[0].host], options))

    def start(self, spec: "JobSpec") -> "Job":
        from rankrun._driver.job import Job  # most of the driver, which loads while the agent boots

        if not (self._thread and self._thread.is_alive()):
            self._open(lambda: None)
        try:
            self._job = Job(self._loop, self._agents, spec)
        except StartError:
            raise
        except RuntimeError as error:  # no thread for its output
            raise StartError(too_many_processes(str(error))) from None
        self._job.begin()
        return self._job

    def close(self) -> None:
        """Ends the job and the agents, and returns when all below them are gone."""
        thread, self._thread = self._thread, None
        if thread:
            self._loop.post(self._loop.stop)
            thread.join()

    def disown(self) -> None:
        """Lets go, in a forked child, of the parent's agents and job."""
        if self._thread:
            self._agents.disown()
        self._thread = self._job = None

    def _open(self, first: Callable[[], object]) -> None:
        loop = self._loop = Loop()
        agents = self._agents = AgentPool(loop)
        # After a Ctrl-C in start(), the thread may or may not run. Whoever gets this lock cleans up.
        claim = threading.Lock()
        thread = threading.Thread(
            target=self._serve, args=(loop, agents, claim), name="rankrun driver", daemon=True
        )
        try:
            first()
            thread.start()
            self._thread = thread
        except BaseException as error:
            if claim.acquire(False):
                agents.close()
                loop.close()
            else:
                loop.post(loop.stop)
                thread.join()
            if type(error) is RuntimeError:  # no thread
                raise StartError(too_many_processes(str(error))) from None
            raise

    def _serve(self, loop: Loop, agents: AgentPool, claim: "threading.Lock") -> None:
        if not claim.acquire(False):
            return
        ending: BaseException = RuntimeError("the launcher was closed while its job ran")
        try:
            loop.run()
        except BaseException as error:
            ending = error
        try:
            agents.close()
            loop.close()
        finally:
            if self._job:
                self._job.abandon(ending)


def _check_size(ranks: int) -> None:
    """Refuses too many ranks early. The agent would too, but only after each had been given a log."""
    try:
        resources.check_limits(ranks, resources.descriptor_limit())
    except UsageError as error:
        raise StartError(str(error)) from None
