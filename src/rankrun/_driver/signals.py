"""Passes to an attempt's ranks the signals that do not end a job, whichever of its rankruns got them."""

import signal
import time
from collections import Counter
from typing import TYPE_CHECKING

from rankrun._driver.link import Link
from rankrun._wire.messages import Signal

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

_ECHO_TIME = 1.0


class Passing:
    """A source is the link to the joined node that got the signal, or None for this rankrun."""

    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._copies: dict[int, Counter[Link | None]] = {}  # of each signal, in its latest burst
        self._heard: dict[int, float] = {}
        self._passed: Counter[int] = Counter()
        self._suspended: set[Link | None] = set()

    def hear(self, source: Link, number: int) -> None:
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.freeze(source, number == signal.SIGSTOP)
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            self._attempt.on_signal(number, source)

    def is_echo(self, source: Link | None, number: int) -> bool:
        """Whether another rankrun has just told of this signal: srun and mpirun send one to each."""
        now = time.monotonic()
        if now - self._heard.get(number, float("-inf")) > _ECHO_TIME:
            self._copies[number], self._passed[number] = Counter(), 0
        self._heard[number] = now
        self._copies[number][source] += 1
        if self._copies[number][source] <= self._passed[number]:
            return True
        self._passed[number] += 1
        return False

    def close(self) -> None:
        for source in list(self._suspended):
            self.freeze(source, False)

    def freeze(self, source: Link | None, frozen: bool) -> None:
        """Keeps all ranks and the job's clock stopped for as long as any rankrun is suspended."""
        was_frozen = bool(self._suspended)
        (self._suspended.add if frozen else self._suspended.discard)(source)
        if was_frozen != bool(self._suspended):
            self._attempt.send(Signal(signal.SIGSTOP if frozen else signal.SIGCONT))
            (self._attempt.clock.pause if frozen else self._attempt.clock.resume)()
