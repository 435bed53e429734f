"""The rules that need no ranks: which report leads, and who gets which GPU."""

import os
import random
import secrets
import sys
import threading

import pytest

from rankrun._testing.gpus import GpuClaim
from rankrun._testing.results import (
    CALL,
    EXPECTED,
    FAILED,
    LOST,
    PASSED,
    SETUP,
    SKIPPED,
    TEARDOWN,
    StepResults,
)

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
    assert (results.patience() is None) == (strongest in (EXPECTED, SKIPPED, PASSED))


def test_a_failure_after_a_peer_has_parted_does_not_lead():
    results = StepResults(2)
    results.add(1, CALL, CALL, FAILED)
    results.parted.add(1)
    results.add(0, CALL, CALL, FAILED)
    assert [step.rank for step in results.body()] == [1, 0]


@pytest.mark.parametrize(("earlier", "counts"), [(PASSED, True), (SKIPPED, False), (FAILED, False)])
def test_a_connection_lost_in_teardown_counts_only_if_nothing_explains_it(earlier, counts):
    results = StepResults(2)
    results.add(1, SETUP, SETUP, earlier)
    results.add(0, TEARDOWN, TEARDOWN, LOST)
    assert bool(results.teardown()) == counts


@pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
def test_claims_never_overlap_and_all_get_their_turn(tmp_path):
    devices, run, done = ["0", "3", "GPU-a", "GPU-b"], secrets.token_hex(), []

    def work(seed):
        chance = random.Random(seed)
        for count in (chance.randint(1, 4) for _ in range(10)):
            claim = GpuClaim(devices, count, run, lambda: None)
            for action in (os.mkdir, os.rmdir):
                for device in claim.devices:
                    action(tmp_path / device)
            claim.release()
            done.append(len(claim.devices) == count)

    workers = [threading.Thread(target=work, args=[seed], daemon=True) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(30)
    assert done == [True] * 40


@pytest.mark.skipif(sys.platform != "linux", reason="the locks are Linux's")
def test_a_worker_gives_up_its_kept_gpus_before_it_waits():
    run = secrets.token_hex()
    kept = GpuClaim(["0", "1"], 1, run, lambda: pytest.fail("there was room"))
    claim = GpuClaim(["0", "1"], 2, run, kept.release)
    claim.release()
    assert claim.devices == ["0", "1"]
