"""Follows the ranks of one `spawn`, and says when the rest may be stopped after a failure.

As under torch that is only once the caller joins, since it may have ended one process on purpose.
"""

import contextlib
import os
import signal
import sys
import time
import weakref
from collections.abc import Iterator
from multiprocessing import connection

from rankrun._driver.api import Job, JobEnded, JobView
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Exited


class Child:
    """What a multiprocessing process needs of its Popen. The driver's thread tells it of the end."""

    def __init__(self, family: "Family") -> None:
        self.pid = 0
        self.returncode: int | None = None
        self.sentinel, self._bell = os.pipe()
        self._family = family
        self.close = weakref.finalize(self, os.close, self.sentinel)
        self.close.atexit = False  # multiprocessing's own exit still waits on it

    def end(self, code: int) -> None:
        if self.returncode is None:
            self.returncode = code
            with contextlib.suppress(BrokenPipeError):  # the caller has seen the code, and closed it
                os.write(self._bell, b".")  # a fork of the caller would keep the end of the file back
            os.close(self._bell)

    def poll(self, flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            with self._family.passing_ctrl_c_on():
                connection.wait([self.sentinel], timeout)
        return self.returncode

    def interrupt(self) -> None:
        self._send(signal.SIGINT)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Family:
    job: Job

    def __init__(self, count: int) -> None:
        self.children = [Child(self) for _ in range(count)]
        self.is_joined = True  # while they start, the caller waits for them too
        self.grace: float | None = None  # as given to `join`
        self._failed_at: float | None = None
        self._killer: Timer | None = None

    def observe(self, view: JobView) -> None:
        self._view = view
        view.subscribe({Exited: self._exited, JobEnded: self._ended})

    def may_stop(self) -> bool:
        """Gives the others their grace to end by themselves, and as long again before SIGKILL."""
        if all(child.returncode is not None for child in self.children):
            return True
        if not self.is_joined:
            return False
        self._failed_at = self._failed_at or time.monotonic()
        if self.grace is None:
            return True
        if time.monotonic() < self._failed_at + self.grace:
            return False
        self._killer = self._view.loop.later(self.grace, self._view.kill)
        return True

    @contextlib.contextmanager
    def passing_ctrl_c_on(self) -> Iterator[None]:
        """Ranks are not in the terminal's process group, as spawned processes are."""
        try:
            yield
        except KeyboardInterrupt as error:
            self.job.unwind(error)
            raise

    def before_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), KeyboardInterrupt):
            self.job.unwind(error)

    def _exited(self, exited: Exited) -> None:
        self.children[exited.rank].end(-exited.signal if exited.signal else exited.code or 0)

    def _ended(self, _: JobEnded) -> None:
        if self._killer:
            self._killer.cancel()
        for child in self.children:
            child.end(1)  # it never started, or was lost with its agent
        self.children = []  # so that their descriptors go with the context, and not at a collection
