"""Turns a scheduler's warning into one call at which rankrun.preempted() becomes true on every rank."""

import signal
from typing import TYPE_CHECKING

from rankrun._observers.preemption import messages as p
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Done, Exited, Message

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt


class Preemption:
    def __init__(self, attempt: "Attempt") -> None:
        self.polled = self.heeded = False
        self.signal = 0
        self._attempt = attempt
        self._uncounted: set[int] = set()
        self._calls = 0
        self._grace: Timer | None = None

    def begin(self, number: int) -> bool:
        attempt = self._attempt
        if not self.polled or number not in (signal.SIGUSR1, signal.SIGTERM) or attempt.ending:
            return False
        if not self.signal:  # a scheduler sends it to every process, and may send both signals
            self.signal = number
            self._uncounted = {
                rank.rank_spec.rank for rank in attempt.ranks if not (rank.finished or rank.exited)
            }
            grace = attempt.options.grace_after_signal
            self._grace = attempt.loop.later(grace, lambda: attempt.interrupt(number, 0))
            attempt.send(p.Count())
        return True

    def hear(self, message: Message) -> bool:
        """Whether the message was meant for this alone."""
        if isinstance(message, p.Polling):
            self.polled = True
            if self._attempt.warned_early:
                self.begin(signal.SIGUSR1)
        elif isinstance(message, p.Warned):
            self.begin(message.signal)
        elif isinstance(message, p.Heeded):
            self.heeded = True
        elif isinstance(message, p.Counted | Done | Exited) and message.rank in self._uncounted:
            self._calls = max(self._calls, message.calls if isinstance(message, p.Counted) else 0)
            self._uncounted.remove(message.rank)
            if not self._uncounted:
                self._attempt.send(p.Decision(self._calls + 1))
        return isinstance(message, p.Polling | p.Warned | p.Heeded | p.Counted)

    def halt(self) -> None:
        for rank in self._attempt.ranks if self.polled else ():
            if not (rank.failure or rank.finished):
                self._attempt.send(p.Halt(rank.rank_spec.rank))

    def close(self) -> None:
        if self._grace:
            self._grace.cancel()
