"""Lets ranks clean up between a failure and the SIGTERM that ends the attempt. No I/O and no clock.

Released, the failed ranks end. That gives their peers a connection error, which runs their `finally`
blocks, and so on through the job. A SIGTERM would cut any of that short, so it waits:

    while                                       it waits for
    a failed rank's process lives               that process
    a rank is handling an exception, or exits   that rank, which is asked again and again
    a rank is in a try or with, with no error   _NOTICE_TIME from the last of the above
    none of these holds, or the grace is over   nothing
"""

from collections.abc import Iterable

from rankrun._driver.evidence import RankState
from rankrun._wire import messages as m

_NOTICE_TIME = 5.0  # for a rank to finish its step and come to its next collective
_ANSWER_TIME = 2.0  # a rank that holds the GIL cannot answer, and keeps its last answer
_PAUSE = 0.05


class WindDown:
    """After each call, send what is in `orders`, and call `tick` at `deadline`, until it is `over`."""

    def __init__(self, ranks: Iterable[RankState], grace: float, now: float) -> None:
        living = [rank for rank in ranks if rank.pid and rank.ended is None and not rank.finished]
        self.orders: list[m.Message] = [m.Release(None)]
        self.exiting = {rank.rank_spec.rank for rank in living if rank.failure}
        self.over = False
        self.deadline = self._limit = now + grace
        self._states = {rank.rank_spec.rank: "" for rank in living if not rank.failure}
        self._unheard: set[int] | None = None  # while a question is under way
        self._next_step = self._last_change = now

    @property
    def unwinding(self) -> set[int]:
        return {rank for rank, state in self._states.items() if state == "unwinding"}

    def hear(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Unwinding) and self._unheard and message.rank in self._unheard:
            self._unheard.remove(message.rank)
            self._states[message.rank] = message.state
        elif isinstance(message, m.Failed) and message.rank in self._states:
            self.forget([message.rank], now)
            self.exiting.add(message.rank)
        elif isinstance(message, m.Exited) or (isinstance(message, m.Done) and message.code == 0):
            self.forget([message.rank], now)

    def forget(self, ranks: Iterable[int], now: float) -> None:
        """These have closed their connections, or their node is lost."""
        for rank in ranks:
            self._states.pop(rank, None)
            self.exiting.discard(rank)
            if self._unheard:
                self._unheard.discard(rank)
        self._last_change = now

    def tick(self, now: float) -> None:
        if now >= self._limit or not (self.exiting or self._states):
            self.over = True
        elif self.exiting:
            self._unheard, self._next_step = None, now
        elif self._unheard is None:
            if now >= self._next_step:
                self._unheard, self._next_step = set(self._states), now + _ANSWER_TIME
                self.orders.append(m.AskUnwinding())
        elif not self._unheard or now >= self._next_step:
            self._unheard, self._next_step = None, now + _PAUSE
            self._judge(now)
        self.deadline = self._limit if self.exiting else min(self._limit, self._next_step)

    def _judge(self, now: float) -> None:
        states = set(self._states.values())
        if "unwinding" in states:
            self._last_change = now
        else:
            self.over = "guarded" not in states or now >= self._last_change + _NOTICE_TIME
