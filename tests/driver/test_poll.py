"""A question to all ranks, on a clock that the test moves."""

from types import SimpleNamespace

from rankrun._driver import poll
from rankrun._wire.loop import Timer
from rankrun._wire.messages import GetStack, Stack


def test_ranks_are_not_silent_while_answers_still_come():
    clock, timers, ends = SimpleNamespace(now=0), [], []

    def later(seconds, callback):
        timers.append(Timer(clock.now + seconds, callback))
        return timers[-1]

    ranks = [SimpleNamespace(pid=1, ended=None)] * 6
    loop = SimpleNamespace(later=later, now=lambda: clock.now)
    attempt = SimpleNamespace(ranks=ranks, loop=loop, send=lambda _: None)
    asked = poll.Poll(
        attempt, GetStack(False), Stack, 3, lambda answers: ends.append((clock.now, [*answers]))
    )
    for _ in range(20):
        clock.now += 1
        if clock.now in (2, 4, 6, 8, 10):
            asked.hear(Stack(clock.now // 2, "answered", []))
        if timers[-1].when <= clock.now and timers[-1].callback:
            timers[-1].callback()
    assert (ends, asked.missing) == ([(13, [1, 2, 3, 4, 5])], {0})
