"""Hands this process's signals to a job, whose ranks are in sessions of their own and would not get them."""

import os
import signal
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankrun._driver.api import Job

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_ALL = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


class Signals:
    """Handles signals inside `with`. Those that come before the job exists are kept for it.

    The signals named in `ending` stop the job, whatever they would otherwise do. With `as_sigterm` the job
    gets SIGTERM in place of any but Ctrl-C's and Ctrl-Z's.
    """

    def __init__(
        self, ending: Iterable[str] = (), *, submitted: bool = False, as_sigterm: bool = False
    ) -> None:
        self._as_sigterm = as_sigterm
        self._ending = {signal.Signals[name] for name in ending}.difference(STOPPING)
        # A shell makes its background jobs ignore SIGINT, yet `kill -INT` should still stop one.
        # A submitted job's script ignores the warning only for as long as there is no handler.
        self._even_if_ignored = (signal.SIGINT, signal.SIGUSR1) if submitted else (signal.SIGINT,)
        self._job: Job | None = None
        self._early: list[int] = []
        self._interrupts = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for number in {*_ALL, *self._ending}:
                if number in self._even_if_ignored or signal.getsignal(number) != signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def give_to(self, job: "Job") -> None:
        self._job = job
        while self._early:
            self._handle(self._early.pop(0), None)

    def _handle(self, number: int, frame: object) -> None:
        job = self._job
        if self._as_sigterm and number not in (signal.SIGINT, signal.SIGTSTP):
            number = signal.SIGTERM
        if job is None:
            self._early.append(number)
        elif number in self._ending:
            job.interrupt(number)
        elif number == signal.SIGTSTP:
            job.freeze(True)
            os.kill(os.getpid(), signal.SIGSTOP)
            job.freeze(False)
        elif number == signal.SIGINT and self._interrupts:
            self._interrupts += 1
            if self._interrupts == 2:  # only once: in a flood of signals, slow handlers nest without end
                job.kill()
        else:
            self._interrupts += number == signal.SIGINT
            job.signal(number)
