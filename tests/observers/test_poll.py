"""A question to all ranks, on a clock that the test moves."""

from support.still_time import WatchedJob

from rankrun._driver.observing import AttemptEnded
from rankrun._observers.poll import Poll
from rankrun._wire.messages import Exited, GetStack, Stack


def ask(job):
    ends = []
    return Poll(
        job.view, GetStack(False), Stack, 3, lambda found: ends.append((job.loop.now(), [*found]))
    ), ends


def test_ranks_are_not_silent_while_answers_still_come():
    job = WatchedJob(6)
    asked, ends = ask(job)
    for rank in range(1, 6):
        job.loop.advance(2)
        job.hear(Stack(rank, "answered", []))
    job.loop.advance(10)
    assert (ends, asked.missing) == ([(13, [1, 2, 3, 4, 5])], {0})


def test_a_rank_that_exits_is_not_waited_for():
    job = WatchedJob(2)
    _, ends = ask(job)
    job.hear(Stack(1, "answered", []), Exited(0, 0, None))
    assert (job.sent, ends) == ([GetStack(False)], [(0, [1])])


def test_the_next_attempts_answers_do_not_count():
    job = WatchedJob(2)
    _, ends = ask(job)
    job.hear(Stack(0, "answered", []), AttemptEnded(), Stack(1, "answered", []))
    job.loop.advance(10)
    assert ends == [(0, [0])]
    assert not any(job.observers.handlers.values())
