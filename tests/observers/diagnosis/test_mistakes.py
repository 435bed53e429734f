"""Users' mistakes on real gloo: the right rank, its line, and what to change."""

import os
from pathlib import Path

import pytest
from support.leaks import long_lived

import rankrun

pytestmark = [pytest.mark.torch, pytest.mark.proof]

PROGRAM = Path(__file__).with_name("mistakes.py")


def at(comment):
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    [number] = [number for number, line in lines if line.endswith(f"# {comment}")]
    return f"at mistakes.py:{number} in"


@pytest.fixture(scope="module")
def failure():
    env = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}  # each test's own would cost a new template
    with rankrun.Launcher(3, timeout=90, preload="torch,torch._dynamo", env=env) as launcher:

        def failure(scenario):
            with long_lived(), pytest.raises(rankrun.JobFailed) as caught:
                launcher.run_script(PROGRAM, scenario)
            return caught.value

        yield failure


BATCHES = "Either the numbers of batches differ"
MODELS = "built different models"
# The status, the odd rank, its line, the others' line, and what the report must say.
MISMATCHES = {
    "longer_rows": (
        "failed",
        1,
        "rows",
        "rows",
        ["long[4, 40] on rank 1", "long[4, 32] on ranks 0,2", "pad"],
    ),
    "longer_rows_at_the_end": ("failed", 1, "last rows", "last rows", ["float[40] on rank 1"]),
    "another_type": ("failed", 1, "shares", "shares", ["double[64] on rank 1", "same dtype"]),
    "too_large_a_share": ("failed", 1, "large share", "large share", ["float[9] on rank 1"]),
    "fewer_batches": ("failed", 1, "metric", "backward", [BATCHES]),
    "fewer_batches_then_barrier": ("deadlock", 1, "epoch's barrier", "backward", [BATCHES]),
    "fewer_batches_before_a_common_branch": ("failed", 1, "common branch", "backward", [BATCHES]),
    "unused_parameters": ("failed", 1, "loss", "backward", ["image.weight, image.bias", "find_unused_param"]),
    "barrier_on_one": (
        "deadlock",
        0,
        "first's barrier",
        None,
        ["under `if is_first`", "Every rank of the group"],
    ),
    "barrier_in_a_save": ("deadlock", 0, "save's barrier", "backward", ["under `if gpu == 0 and epoch"]),
    "barrier_if_best": ("deadlock", 1, "best's barrier", "backward", ["Only rank 1", "`if loss < best`"]),
    "barrier_that_passes": (
        "deadlock",
        0,
        "usual barrier",
        None,
        ["Already collective 1", "an earlier call"],
    ),
    "forward_on_one": ("deadlock", 0, "evaluation", None, ["under `if rank == 0`", "model.module"]),
    "sharded_save_on_one": ("deadlock", 0, "save", None, ["Saving a sharded model needs every rank"]),
    "more_buffers": ("failed", 1, "buffers", "buffers", [MODELS]),
    "more_layers": ("failed", 1, "layers", "layers", [MODELS, "216 parameters in 6 tensors"]),
    "more_classes": ("failed", 0, "classes", "classes", [MODELS, "99 parameters"]),
    "wider_on_the_last": ("failed", 2, "width", "width", [MODELS]),
    "short_time_out": ("failed", 1, "hasty", "hasty", ["barrier on rank 1, against all_reduce"]),
}


@pytest.mark.parametrize("scenario", MISMATCHES)
def test_a_mismatch_blames_the_odd_rank_and_shows_both_sides(failure, scenario):
    status, rank, line, others_line, words = MISMATCHES[scenario]
    failed = failure(scenario)
    odd, usual = failed.report.causes[:2]
    assert (failed.report.status, failed.report.exit_code) == (status, 124 if status == "deadlock" else 1), (
        failed
    )
    assert (odd.kind, odd.ranks, usual.kind, len(usual.ranks)) == ("mismatch", [rank], "mismatch", 2), failed
    assert at(line) in odd.message and (not others_line or at(others_line) in usual.message), failed
    assert [word for word in words if word not in str(failed)] == [], failed


def test_a_rank_that_ends_a_batch_short(failure):
    [cause] = failure("fewer_batches_at_the_end").report.causes
    assert (cause.kind, cause.ranks) == ("left_early", [1]) and BATCHES in cause.message


@pytest.mark.parametrize("scenario", ["no_known_mistake", "all_within_an_except"])
def test_no_mistake_is_named_where_none_fits(failure, scenario):
    first = failure(scenario).report.causes[0]
    assert (first.kind, first.ranks) == ("mismatch", [1])
    assert first.message.splitlines()[1:] == [
        "Collective 1 of the default group differs: barrier on rank 1, "
        "against all_reduce of float[1] on ranks 0,2."
    ]


def test_a_call_of_its_own_between_two_epochs_is_not_taken_for_fewer_batches(failure):
    failed = failure("barrier_behind_a_return")
    assert "where `if rank` at mistakes.py" in str(failed), failed
    assert failed.report.causes[0].ranks == [0] and "batches" not in str(failed), failed


def test_an_evaluation_on_one_rank_is_blamed_though_the_others_have_finished(failure):
    failed = failure("forward_on_one_at_the_end")
    assert [(one.kind, one.ranks) for one in failed.report.causes] == [
        ("mismatch", [0]),
        ("left_early", [1, 2]),
    ]
    assert "model.module" in str(failed) and at("evaluation") in str(failed)


def test_one_collective_too_many_is_blamed_though_the_others_have_finished(failure):
    failed = failure("one_round_more")
    causes = [(one.kind, one.ranks) for one in failed.report.causes]
    assert causes == [("mismatch", [1]), ("left_early", [0, 2])], failed
    assert f"(collective 3 of the default group) {at('round')}" in failed.report.causes[0].message


@pytest.mark.parametrize(
    "scenario", ["skips_a_gather", "skips_a_gather_and_destroys", "destroys_and_finishes_last"]
)
def test_a_finished_rank_that_did_its_part_has_not_left_early(failure, scenario):
    failed = failure(scenario)
    assert [(one.kind, one.ranks) for one in failed.report.causes] == [("left_early", [2])], failed
    assert "`if" not in str(failed)


@pytest.mark.parametrize("scenario", ["destroys_and_runs_on", "destroys_before_a_barrier"])
def test_a_rank_that_destroys_its_group_too_early_is_named_though_it_runs_on(failure, scenario):
    failed = failure(scenario)
    assert [(one.kind, one.ranks) for one in failed.report.causes] == [("left_early", [2])], failed
    assert "destroyed the process group while the others still needed it" in str(failed)


def test_the_branch_around_a_sub_groups_collective_is_no_mistake(failure):
    failed = failure("leaves_its_pair")
    assert [(one.kind, one.ranks) for one in failed.report.causes] == [("left_early", [1])], failed
    assert "`if" not in str(failed)


def test_a_ring_says_who_waits_for_whom(failure):
    text = str(failure("all_send_first"))
    assert (
        "Rank 0 waits to send to rank 1; rank 1 waits to send to rank 2; rank 2 waits to send to rank 0."
        in text
    )
    assert "Every rank sends first" in text


@pytest.mark.torch_from((2, 11), "its schedule refuses so few micro-batches")
def test_so_does_torchs_own_pipeline(failure):
    failed = failure("fewer_micro_batches")
    assert failed.report.status == "deadlock", failed
    assert "rank 1 waits to receive from rank 2; rank 2 waits to receive from rank 1." in str(failed)
    assert "number of micro-batches" in str(failed) and "receives first" not in str(failed)


@pytest.mark.parametrize(
    "scenario", ["barrier_in_finally", "count_in_finally", "other_group_in_finally", "barrier_in_except"]
)
def test_the_error_that_a_blocked_rank_is_handling_comes_first(failure, scenario):
    failed = failure(scenario)
    first = failed.report.causes[0]
    assert (failed.report.status, failed.report.exit_code) == ("failed", 1), failed
    assert (first.kind, first.ranks, first.message) == (
        "exception",
        [1],
        "ValueError: label 12 is out of range",
    )
    assert "raised ValueError" in str(failed).splitlines()[0] and "batches" not in str(failed)


def test_what_differs_in_the_clean_up_after_a_failure_is_no_cause(failure):
    report = failure("exits_while_the_others_clean_up_differently").report
    assert (report.exit_code, [(cause.kind, cause.ranks) for cause in report.causes]) == (3, [("exit", [1])])
