"""How long ranks may clean up after a failure, with no process and no clock."""

import pytest
from support.still_time import WatchedJob

from rankrun._driver.evidence import Failure
from rankrun._driver.winddown import WindDown
from rankrun._wire import messages as m

GRACE = 30


def after_rank_0_failed(size=2):
    ranks = WatchedJob(size).ranks
    ranks[0].failure = Failure(0, "exception", 1, "ValueError")
    return WindDown(ranks.values(), GRACE, 0)


def ends_at(wind_down, answer, now=0):
    """Rank 1 answers each question with `answer(now)`, or not at all for None."""
    while True:
        wind_down.tick(now)
        if wind_down.over:
            return now
        if m.AskUnwinding() in wind_down.orders and (state := answer(now)) is not None:
            wind_down.hear(m.Unwinding(1, state), now)
        else:
            now = wind_down.deadline
        wind_down.orders.clear()


def test_it_releases_the_failed_rank_and_asks_nobody_while_that_lives():
    wind_down = after_rank_0_failed()
    wind_down.tick(1)
    assert (wind_down.orders, wind_down.deadline) == ([m.Release(None)], GRACE)
    wind_down.tick(GRACE)
    assert wind_down.over and wind_down.exiting == {0}


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        (lambda now: "", 0),
        (lambda now: None, 2),
        (lambda now: "guarded", 5),
        (lambda now: "unwinding" if now < 8 else "", 8),
        (lambda now: "unwinding" if now < 8 else "guarded", 13),
        (lambda now: "unwinding" if now < 1 else None, GRACE),
    ],
    ids=["unguarded", "silent", "guarded", "cleans up", "cleans up and goes on", "holds the GIL in clean-up"],
)
def test_it_waits_for_a_peer_as_its_table_says(answer, seconds):
    wind_down = after_rank_0_failed()
    wind_down.hear(m.Exited(0, 1, None), 0)
    assert ends_at(wind_down, answer) == pytest.approx(seconds, abs=0.1)


def test_a_peer_that_fails_in_turn_is_waited_for_and_a_lost_one_is_not():
    wind_down = after_rank_0_failed(3)
    wind_down.hear(m.Exited(0, 1, None), 0)
    wind_down.hear(m.Failed(1, "exception", 1, "lost", ""), 1)
    wind_down.forget([2], 1)
    wind_down.tick(20)
    assert not wind_down.over
    wind_down.hear(m.Exited(1, 1, None), 21)
    wind_down.tick(21)
    assert wind_down.over
