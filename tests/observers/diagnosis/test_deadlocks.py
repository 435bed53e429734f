"""Deadlocks, healthy jobs that look like one, and stalls, on real gloo."""

import contextlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.leaks import long_lived

import rankrun
from rankrun._observers.diagnosis import stalls

pytestmark = pytest.mark.torch

SCENARIOS = Path(__file__).with_name("scenarios.py")


def at(comment):
    [number] = [
        n for n, line in enumerate(SCENARIOS.read_text().splitlines(), 1) if line.endswith(f"# {comment}")
    ]
    return f"at scenarios.py:{number} in"


@pytest.fixture(scope="module")
def run():
    """Runs a scenario with these options. All share one template, which saves importing torch each time."""
    env = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}  # each test's own would cost a new template
    with rankrun.Launcher(3, timeout=40, preload="torch,torch._dynamo", env=env) as launcher:
        usual = launcher._options

        def run(scenario, **options):
            launcher._options = usual._replace(**options)
            with long_lived():
                return launcher.run_script(SCENARIOS, scenario)

        yield run


def failure(run, scenario, **options):
    with pytest.raises(rankrun.JobFailed) as caught:
        run(scenario, **options)
    return caught.value


ODD_AND_USUAL = [([1], "barrier", "odd barrier"), ([0, 2], "all_reduce of float[1]", "usual all_reduce")]
DEADLOCKS = {
    "different_collectives": ODD_AND_USUAL,
    "skipped_collective": [
        ([2], "broadcast of float[1] from rank 0 (collective 2100 of the default group)", "early broadcast"),
        ([0, 1], "all_reduce of float[1] (collective 2100 of the default group)", "skipped all_reduce"),
    ],
    "cycle_of_groups": [
        ([0], "group 1 of ranks 0-1", "cycle"),
        ([1], "group 2 of ranks 1-2", "cycle"),
        ([2], "group 3 of ranks 0,2", "cycle"),
    ],
    "two_of_three": [([0], "all_reduce", "pair"), ([1], "barrier", "pair")],
    "ddp_backward": [([0], "barrier", "after backward"), ([1, 2], "all_reduce", "backward")],
    "receive_against_barrier": [([2], "recv from rank 0", "lone recv"), ([0, 1], "barrier", "beside recv")],
    "all_receive_first": [([0, 1, 2], "wait() on a send or receive", "request")],
    "different_roots": [([0], "from rank 1", "roots"), ([1, 2], "from rank 0", "roots")],
    "lone_new_group": [([0], "new_group", "lone new_group"), ([1, 2], "barrier", "beside new_group")],
    "awaited_later": [([0], "all_reduce", "later"), ([1, 2], "barrier", "later")],
    "beside_a_finished_rank": [([0, 1], "wait() on a send or receive", "beside the finished")],
    "in_a_thread": ODD_AND_USUAL,
    "beside_loader_workers": ODD_AND_USUAL,
    "after_a_thread_has_ended": ODD_AND_USUAL,
}
# In these, no collective differs between the ranks.
CYCLES = ("cycle_of_groups", "receive_against_barrier", "all_receive_first", "lone_new_group")
CYCLES += ("beside_a_finished_rank",)


@pytest.mark.parametrize("scenario", DEADLOCKS)
@pytest.mark.proof
def test_a_deadlock_is_proven_and_explained(run, scenario):
    failed = failure(run, scenario)
    report = failed.report
    assert (report.status, report.exit_code) == ("deadlock", 124), failed
    assert [cause.ranks for cause in report.causes] == [ranks for ranks, _, _ in DEADLOCKS[scenario]], failed
    for cause, (_, operation, comment) in zip(report.causes, DEADLOCKS[scenario], strict=True):
        assert cause.kind == ("deadlock" if scenario in CYCLES else "mismatch")
        assert operation in cause.message and at(comment) in cause.message
        assert f"# {comment}" in cause.traceback or scenario == "awaited_later"  # that has the call's line
        assert at(comment) in str(failed)


@pytest.mark.skipif(not (find_spec("lightning") and find_spec("rich")), reason="needs lightning and rich")
@pytest.mark.proof
def test_lightnings_progress_bar_hides_no_deadlock(run):
    assert failure(run, "beside_lightnings_progress_bar", timeout=80).report.status == "deadlock"


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario, leaver, comment",
    [
        ("host_leaves", 0, "left behind"),
        ("leaves_its_sockets_open", 1, "left behind by a parent"),
        ("leaves_before_new_group", 1, "left behind at the store"),
    ],
)
@pytest.mark.proof
def test_a_wait_for_a_finished_rank_is_left_early(run, scenario, leaver, comment):
    failed = failure(run, scenario)
    [cause] = failed.report.causes
    assert (failed.report.exit_code, cause.kind, cause.ranks) == (1, "left_early", [leaver]), failed
    assert f"# {comment}" in cause.traceback


@pytest.mark.slow
@pytest.mark.proof
def test_a_wait_that_outlasts_the_finished_ranks_connections_is_left_early(run):
    [cause] = failure(run, "leaves_a_receiver_from_any_rank").report.causes
    assert (cause.kind, cause.ranks) == ("left_early", [1, 2]) and "# left listening" in cause.traceback


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "slow_rank",
        "holds_the_gil",
        "slow_collective",
        "slow_messages",
        "sends_among_collectives",
        "pending_but_not_blocked",
        "unblocked_by_a_timer",
        "unblocked_by_a_bare_thread",
        "unblocked_by_another_process",
        "unblocked_by_a_signal",
        "unblocked_by_anothers_signal",
        "waits_for_an_outsider",
        "waits_for_an_outsider_in_a_listed_group",
        "reads_until_the_sender_hangs_up",
        "catches_a_late_hang_up",
        pytest.param(
            "one_operation_times_out", marks=pytest.mark.torch_from((2, 9), "gloo ignores that time-out")
        ),
        "gives_up_waiting",
        "means_to_time_out",
        "slow_root",
        "finishes_early_by_right",
    ],
)
def test_a_healthy_job_is_left_alone(run, scenario, capfd):
    assert run(scenario).status == "ok"
    assert "rankrun" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.proof
def test_an_overloaded_machine_changes_neither_answer(run):
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        assert run("sends_among_collectives").status == "ok"
        assert failure(run, "different_roots").report.status == "deadlock"


@pytest.mark.slow
@pytest.mark.proof
def test_a_deadlock_can_be_left_running(run, capfd):
    failed = failure(run, "different_collectives", on_deadlock="warn", timeout=6)
    notes = capfd.readouterr().err
    assert failed.report.status == "timeout"
    assert notes.count("the job is deadlocked") == 1 and "Rank 1 is blocked in barrier" in notes


@pytest.mark.slow
@pytest.mark.proof
def test_a_deadlock_that_a_time_out_may_end_gets_an_early_note_and_runs_on(run, capfd, monkeypatch):
    monkeypatch.setattr(stalls, "EARLY_NOTE_AFTER", 0.5)
    assert failure(run, "deadlock_with_a_time_out", timeout=5).report.status == "timeout"
    notes = capfd.readouterr().err
    assert notes.count("rankrun:") == 1 and "not proven: rank 0 has a time-out of 5 minutes or less" in notes


@pytest.mark.slow
def test_a_rank_that_never_joins_is_not_blamed_by_one_that_catches_its_time_out(cli):
    source = """
    import datetime, os, torch.distributed as dist
    if os.environ["RANK"] == "0":
        try:
            dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2))
        except RuntimeError:
            print("alone")
    """
    assert cli.run("-n", 2, cli.write(source)).ok().stdout == "alone\n"


@pytest.mark.slow
def test_a_stall_gets_one_note(run, capfd, monkeypatch):
    monkeypatch.setattr(stalls, "NOTE_AFTER", 1.0)
    assert failure(run, "sleeps_for_ever", timeout=6).report.status == "timeout"
    notes = capfd.readouterr().err
    assert notes.count("rankrun:") == 1
    assert "ranks 0,2 have waited" in notes and "for rank 1" in notes
    assert f"Rank 1 is {at('asleep')}" in notes and at("waits for the sleeper") in notes


def test_a_hang_timeout_blames_the_rank_that_is_waited_for(run):
    report = failure(run, "sleeps_for_ever", hang_timeout=1).report
    assert (report.status, report.exit_code) == ("timeout", 124)
    assert [(cause.kind, cause.ranks) for cause in report.causes] == [("hang", [1]), ("hang", [0, 2])]
    assert at("asleep") in report.causes[0].message


@pytest.mark.slow
def test_a_former_groups_collectives_do_not_count_for_the_next(run, monkeypatch):
    monkeypatch.setattr(stalls, "EARLY_NOTE_AFTER", 1.0)
    assert run("after_a_new_start").status == "ok"


def test_ranks_that_wait_inside_ddps_forward_still_answer(run):
    causes = failure(run, "sleeps_after_the_first_step", hang_timeout=2).report.causes
    assert [cause.ranks for cause in causes] == [[0], [1, 2]] and "waiting in" in causes[1].message


def test_a_loaders_checks_on_its_stuck_worker_are_no_progress(run):
    text = str(failure(run, "all_loaders_hang", hang_timeout=2))
    assert "That is the --hang-timeout" in text and "# in the worker" in text


def test_a_hang_timeout_blames_the_rank_that_never_joins(run):
    failed = failure(run, "never_joins", hang_timeout=1)
    assert failed.report.causes[0].ranks == [2], failed
    assert "waiting in init_process_group" in failed.report.causes[1].message


def test_a_rank_that_has_only_just_joined_is_not_blamed(run):
    failed = failure(run, "one_joins_late_and_one_never", hang_timeout=4)
    assert failed.report.causes[0].ranks == [2] and "for rank 2." in str(failed), failed


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario, why",
    [
        ("deadlock_with_a_live_thread", "rank 0 has a thread, uploader, that may still act"),
        ("deadlock_under_another_torch", "does not tell enough"),
    ],
)
@pytest.mark.proof
def test_without_proof_a_deadlock_is_only_a_stall(run, scenario, why):
    failed = failure(run, scenario, hang_timeout=2.5)
    assert failed.report.status == "timeout" and why in str(failed)


@pytest.mark.slow
def test_one_ranks_patience_covers_those_that_wait_for_it(run):
    assert run("patient", hang_timeout=1.5).status == "ok"


@pytest.mark.proof
def test_a_deadlock_in_a_function_leaves_the_launcher_usable():
    def diverge():
        import torch
        import torch.distributed as dist

        dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))

    with rankrun.Launcher(2, timeout=90) as launcher:
        with pytest.raises(rankrun.JobFailed, match=r"deadlocked.*all_reduce.* at test_deadlocks.py"):
            launcher.run(diverge)
        assert launcher.run(int, "7") == [7, 7]


@pytest.mark.slow
@pytest.mark.proof
def test_a_deadlock_in_a_test_fails_that_test_alone(cli):
    cli.write(
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_stuck(rank):
            dist.barrier() if rank else dist.all_reduce(torch.ones(1))

        @pytest.mark.ranks(2)
        def test_next():
            dist.barrier()
        """,
        "test_it.py",
    )
    result = cli.python("-m", "pytest", "-p", "no:cacheprovider", "test_it.py")
    assert "1 failed, 1 passed" in result.stdout, result
    assert "deadlock" in result.stdout and "at test_it.py:5 in test_stuck" in result.stdout


@pytest.mark.slow
@pytest.mark.proof
def test_the_time_out_that_monais_harness_sets_hides_no_deadlock(cli):
    source = """
    import unittest, torch, torch.distributed as dist
    from rankrun.compat.monai import DistCall, DistTestCase

    class Case(DistTestCase):
        @DistCall(nproc_per_node=2)
        def test_stuck(self):
            dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))

    unittest.main()
    """
    assert "deadlocked" in cli.python(cli.write(source)).stderr


@pytest.mark.proof
def test_a_deadlock_across_nodes(cli, cluster):
    words = [
        "--hosts",
        "node1,node2:2",
        "--timeout",
        40,
        "--log-dir",
        "logs",
        SCENARIOS,
        "different_collectives",
    ]
    result = cli.run(*words, prefix=cluster.command("login", []))
    assert result.returncode == 124, result
    assert "rank 1 on node2 was blocked in barrier" in result.stderr
    assert cli.report()["status"] == "deadlock"


@pytest.mark.proof
def test_a_deadlock_across_nodes_that_each_run_their_own_rankrun(cli, cluster):
    words = ["--nnodes", 3, "--master-addr", "node1", "--master-port", 29617, "--timeout", 60]
    nodes = [
        cli.start(*words, "--node-rank", rank, SCENARIOS, "different_roots", prefix=cluster.command(host, []))
        for rank, host in enumerate(["node1", "node2", "node3"])
    ]
    for result in [node.wait() for node in nodes]:
        assert result.returncode == 124 and "rank 0 on node1 was blocked in broadcast" in result.stderr, (
            result
        )
