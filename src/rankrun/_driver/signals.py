"""Passes to an attempt's ranks the signals that do not end a job, whichever of its rankruns got them."""

import signal
import time
from collections import Counter

from rankrun._driver.clock import Clock
from rankrun._driver.node import Members, Node
from rankrun._wire.messages import Signal

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_ECHO_TIME = 1.0


class SignalFanOut:
    """A source is the joined node that got the signal, or None for this rankrun."""

    def __init__(self, members: Members, clock: Clock) -> None:
        self._members, self._clock = members, clock
        self._copies: dict[int, Counter[Node | None]] = {}  # of each signal, in its latest burst
        self._heard: dict[int, float] = {}
        self._passed: Counter[int] = Counter()
        self._suspended: set[Node | None] = set()

    def pass_on(self, source: Node | None, order: Signal) -> None:
        if not self._is_echo(source, order.signal):
            self._members.send(order)

    def _is_echo(self, source: Node | None, number: int) -> bool:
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

    def freeze(self, source: Node | None, frozen: bool) -> None:
        """Keeps all ranks and the job's clock stopped for as long as any rankrun is suspended."""
        was_frozen = bool(self._suspended)
        (self._suspended.add if frozen else self._suspended.discard)(source)
        if was_frozen != bool(self._suspended):
            self._members.send(Signal(signal.SIGSTOP if frozen else signal.SIGCONT))
            (self._clock.pause if frozen else self._clock.resume)()
