"""What the driver makes of the ranks' words, with no process."""

import tracemalloc

import pytest
from support.still_time import WatchedJob

from rankrun._driver.observing import AttemptEnded
from rankrun._driver.verdict import Ending
from rankrun._observers.insight.training.driver import Training
from rankrun._observers.insight.training.messages import AskNonFinite, Fingerprint, NonFinite, RepeatedOrder
from rankrun._wire.messages import Failed


def watched(size=3, **options):
    Training((job := WatchedJob(size, **options)).view)
    return job


def described(rank, iteration, parameters="aaaabbbb", size=3, model="m"):
    names = ["weight", "bias"] * (rank == 0)
    return Fingerprint(rank, model, size, iteration, iteration, "used", parameters, names, "", "", "", False)


def iteration(job, number, odd=()):
    job.hear(*(described(rank, number, "aaaacccc" if rank in odd else "aaaabbbb") for rank in range(3)))


def findings(job):
    return [(one.kind, one.ranks, one.step) for one in job.observers.findings.values()]


def remark(job):
    return job.observers.reviewers[0].revise(Ending("failed", 1, [])).remark


def test_a_difference_is_noted_once_it_lasts():
    job = watched()
    for number, odd in [(1, [2]), (2, []), (3, [2])]:
        iteration(job, number, odd)
    assert job.notes == []
    for number in (4, 8, 16):
        iteration(job, number, [2])
    (note,) = job.notes
    assert (
        "the model on rank 2 differs from that on ranks 0-1 in parameter bias, first seen at step 3" in note
    )


def test_attempts_are_not_compared_and_what_one_ends_with_is_kept():
    job = watched()
    job.hear(described(0, 1, "aaaacccc"), AttemptEnded(), described(1, 1), described(2, 1), AttemptEnded())
    assert findings(job) == []
    job.hear(described(0, 1, "aaaacccc"), described(1, 1), RepeatedOrder(1, 7, True), AttemptEnded())
    assert findings(job) == [("replicas_differ", [0, 1], 1), ("same_order", [1], 7)] and job.notes == []


def test_a_joined_node_leaves_it_to_its_coordinator():
    job = watched(decides=False)
    job.hear(NonFinite(1, 5, 0, 0, True), AttemptEnded())
    assert findings(job) == job.sent == []


def test_all_ranks_are_heard_before_one_is_blamed_for_a_nan():
    job = watched()
    job.hear(NonFinite(0, 6, 6, 1, True))
    assert job.sent == [AskNonFinite(False)] and job.notes == []
    job.hear(NonFinite(0, 6, 6, 1, True), NonFinite(1, 5, 5, 2))
    job.loop.advance(2)  # rank 2 never answers
    assert findings(job) == [("non_finite", [1], 5)] and len(job.notes) == 1
    assert remark(job).startswith("Earlier, the gradient of rank 1 was not finite at step 5")


@pytest.mark.parametrize(
    ("error", "is_asked"),
    [
        ("loss is NaN", True),
        ("is non-finite", True),
        ("assert not x.isinf()", True),
        ("no info on nano", False),
    ],
)
def test_a_value_that_did_no_harm_matters_only_to_an_error_about_one(error, is_asked):
    job, ready = watched(1), []
    job.hear(Failed(0, "exception", 1, "Error", f'  File "/nan/train.py", line 1\n    {error}\nError\n'))
    job.observers.reviewers[0].prepare(None, lambda: ready.append(True))
    assert (job.sent, ready) == (([AskNonFinite(True)], []) if is_asked else ([], [True]))
    job.hear(NonFinite(0, 4))
    assert ready == [True] and bool(remark(job)) == is_asked


@pytest.mark.slow
def test_memory_stops_growing_for_many_ranks_that_never_match():
    job, sizes = watched(1024), []
    tracemalloc.start()
    for number in range(40):
        job.hear(*(described(rank, number, f"{rank:2048}", 1024, f"{rank}-{number}") for rank in range(1024)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < 1.5 * sizes[10] < 20e6
