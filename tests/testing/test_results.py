"""Which rank's report leads."""

import random

import pytest

from rankrun._testing.protocol import CALL, EXPECTED, FAILED, LOST, PASSED, SETUP, SKIPPED, TEARDOWN
from rankrun._testing.results import StepResults

STRONGEST_FIRST = [FAILED, EXPECTED, SKIPPED, LOST, PASSED]


@pytest.mark.parametrize("seed", range(50))
def test_the_strongest_result_leads_in_any_order_of_arrival(seed):
    chance = random.Random(seed)
    kinds = [chance.choice(STRONGEST_FIRST) for _ in range(chance.randint(1, 5))]
    results = StepResults(len(kinds))
    order = chance.sample(range(len(kinds)), len(kinds))
    met = [results.add(rank, CALL, CALL, kinds[rank]) for rank in order]
    strongest = min(kinds, key=STRONGEST_FIRST.index)
    expected = [] if strongest == PASSED else [(kinds.index(strongest), strongest)]
    assert [(step.rank, step.kind) for step in results.body()[:1]] == expected
    assert met == [False] * (len(kinds) - 1) + [strongest != PASSED]
    assert (results.time_left() is None) == (strongest in (EXPECTED, SKIPPED, PASSED))


def test_a_failure_after_a_peer_has_disconnected_does_not_lead():
    results = StepResults(2)
    results.add(1, CALL, CALL, FAILED)
    results.disconnected.add(1)
    results.add(0, CALL, CALL, FAILED)
    assert [step.rank for step in results.body()] == [1, 0]


@pytest.mark.parametrize(("earlier", "counts"), [(PASSED, True), (SKIPPED, False), (FAILED, False)])
def test_a_connection_lost_in_teardown_counts_only_if_nothing_explains_it(earlier, counts):
    results = StepResults(2)
    results.add(1, SETUP, SETUP, earlier)
    results.add(0, TEARDOWN, TEARDOWN, LOST)
    assert bool(results.teardown()) == counts
