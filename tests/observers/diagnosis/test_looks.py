"""The two looks that a proof needs, with the order of messages under the test's control."""

import pytest
from support.still_time import WatchedJob

from rankrun._observers.diagnosis.deadlocks import Deadlocks
from rankrun._observers.diagnosis.messages import Probed, Wait
from rankrun._wire.messages import Done


class Attempt(WatchedJob):
    def __init__(self, size):
        super().__init__(size)
        self.farewells = {}
        Deadlocks(self.view, self.farewells)

    @property
    def round(self):
        return self.sent[-1].round if self.sent else 0

    def look(self, *reports):
        """The ranks answer the current round, and time passes."""
        self.hear(*(report._replace(round=self.round) for report in reports))
        self.loop.step()


def blocked(rank, operation, size=2, group="0", **entered):
    return Probed(rank, 0, [Wait(operation, group, [[0, size, 1]], 1)], {group: 1, **entered}, "", True, [7])


FIRST, SECOND = blocked(0, "barrier"), blocked(1, "all_reduce")


@pytest.mark.parametrize(
    "answers, concluded",
    [
        ([FIRST, SECOND], ("deadlock", [[0], [1]])),
        ([FIRST, SECOND._replace(mark=[8])], None),
        ([FIRST, Probed(1)], None),
        ([FIRST], None),
    ],
    ids=["the same", "a thread ran", "no longer blocked", "no answer"],
)
def test_only_a_second_look_that_finds_the_same_is_a_proof(answers, concluded):
    attempt = Attempt(2)
    attempt.look(FIRST, SECOND)
    assert (attempt.round, attempt.concluded) == (1, None)
    attempt.look(*answers)
    assert attempt.concluded == concluded


def test_a_rank_that_comes_late_is_in_the_report():
    attempt = Attempt(3)
    ranks = [blocked(0, "barrier", 3), blocked(1, "all_reduce", 3), blocked(2, "barrier", 3)]
    attempt.look(*ranks[:2])
    attempt.look(*ranks)
    attempt.loop.step()
    attempt.look(*ranks)
    assert attempt.concluded == ("deadlock", [[1], [0, 2]])


def test_a_rank_that_finishes_during_a_look_is_judged_by_its_farewell():
    attempt = Attempt(4)
    waiter = blocked(2, "barrier", 4, "all")
    behind = blocked(3, "broadcast", 9, "other", all=0)
    attempt.look(FIRST, SECOND, waiter, behind)
    attempt.hear(behind._replace(round=1))
    attempt.farewells[3], attempt.ranks[3].finished = {"all": 1}, True
    attempt.hear(Done(3, 0, True))
    attempt.look(Probed(0), Probed(1), waiter)
    assert attempt.concluded is None
