"""The checks of the training, with real ranks. A job has at most one finding of each kind.

With DEVICE=cuda BACKEND=nccl they run on a GPU.
"""

import sys

import pytest
from support.running import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.slow]

SUPPORT = ROOT / "tests/support"
PROGRAM = SUPPORT / "training_program.py"
ALL = [0, 1, 2]

# The path of a GPU's tensors, whose copies arrive only after a few looks.
LATE = """
    import itertools, os, sys, types

    os.environ.update(DEVICE="cpu", BACKEND="gloo")
    import training_program
    from rankrun._observers.insight.training import attention, finite, tensors

    def begin_copy(tensor):
        looks = itertools.count()
        return tensor, types.SimpleNamespace(query=lambda: next(looks) > 1)

    finite.is_deferred = tensors.is_deferred = lambda tensor: True
    tensors._begin_copy = begin_copy
    attention._SHORT_STEP = 60
    kept = training_program.main(sys.argv[1:])
"""


def run(cli, *words, status=0):
    """Returns what the job printed, and its findings by kind."""
    result = cli.run("-n", 3, "--log-dir", "logs", *words, env={"PYTHONPATH": str(SUPPORT)}, timeout=200)
    assert result.returncode == status, result
    timing = ("straggler", "input_bound", "memory_growth")
    found = {one["kind"]: one for one in cli.report()["findings"] if one["kind"] not in timing}
    assert all(f"rankrun: {one['message']}" in result.stderr for one in found.values())
    return result, found


def ranks_of(found):
    return {kind: one["ranks"] for kind, one in found.items()}


@pytest.mark.timeout(240)
@pytest.mark.torch_from((2, 7), "FSDP2 does not run on CPU")
def test_healthy_patterns_get_no_finding_and_end_no_check(cli):
    """The faults show that each check still runs. A healthy pattern's finding would have an earlier step."""
    script = cli.write("""
        import training_program as program
        from rankrun._observers.insight.steps import STEPS

        program.HEALTHY["mark"] = lambda: setattr(STEPS, "count", 10_000)
        program.main(["healthy", "same_seed", "no_set_epoch", "nan_input"])
    """)
    _, found = run(cli, script)
    assert {kind: (one["ranks"], one["step"] - 10_000) for kind, one in found.items()} == {
        "same_data": (ALL, 0),
        "same_order": (ALL, 14),
        "non_finite": ([1], 26),
    }
    assert "set_epoch" in found["same_order"]["message"]
    assert "the input of rank 1" in found["non_finite"]["message"]


@pytest.mark.parametrize("is_late", [False, True], ids=["cpu", "as on a gpu"])
def test_the_odd_rank_is_named(cli, is_late):
    scenes = ["edited_on_one_rank", "two_ranks_share_data", "seeded_before_each_epoch", "nan_gradient"]
    _, found = run(cli, cli.write(LATE) if is_late else PROGRAM, *scenes)
    assert ranks_of(found) == {
        "replicas_differ": [1],
        "same_data": [0, 1],
        "same_order": ALL,
        "non_finite": [1],
    }
    assert "in parameter 3.bias, first seen at step 8" in found["replicas_differ"]["message"]
    assert "Seed its generator once" in found["same_order"]["message"]
    assert "gradient of rank 1 was not finite at step 117" in found["non_finite"]["message"]


@pytest.mark.torch_from((2, 7), "FSDP2 does not run on CPU")
def test_faults_without_a_wrapper(cli):
    _, found = run(cli, "--cold", PROGRAM, "never_broadcast", "no_sampler_by_hand", "nan_loss")
    assert ranks_of(found) == {"replicas_differ": ALL, "same_data": ALL, "non_finite": [1]}
    assert "the loss of rank 1" in found["non_finite"]["message"]


@pytest.mark.torch_from((2, 7), "FSDP2 does not run on CPU")
@pytest.mark.parametrize("is_late", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_failure_of_all_ranks_names_the_one_where_the_nan_began(cli, is_late):
    scenes = (
        ["uneven_inputs", "skipped_steps_of_a_scaler", "refused_gradient"]
        if is_late
        else ["no_sampler_under_fsdp"]
    )
    words = [cli.write(LATE), *scenes] if is_late else [PROGRAM, *scenes, "refused_gradient"]
    result, found = run(cli, *words, status=1)
    assert ranks_of(found) == {"non_finite": [1]} | ({} if is_late else {"same_data": ALL})
    assert "Earlier, the " in result.stderr and "of rank 1 was not finite" in cli.report()["text"]
    assert [cause["ranks"] for cause in cli.report()["causes"]] == [[1]] and "It spread" in result.stderr


@pytest.mark.timeout(300)
def test_nothing_differs_from_a_job_without_insight(cli):
    program = SUPPORT / "no_effect_program.py"
    on, off = (cli.run("-n", 2, flag, program, timeout=140) for flag in ("--insight", "--no-insight"))
    assert on.ok().stdout == off.ok().stdout and "whole step" in on.stdout


def test_a_check_that_raises_ends_alone_also_behind_a_wrapper(cli):
    script = cli.write("""
        import training_program
        from rankrun._observers.insight.training.finite import FiniteCheck

        FiniteCheck.backward = lambda *_: 1 / 0
        training_program.main(["bypassed_wrapper", "nan_input"])
    """)
    result, found = run(cli, "--no-python", "sh", "-c", f'"$0" {script}; exit $?', sys.executable)
    assert ranks_of(found) == {"replicas_differ": ALL} and "ZeroDivision" not in result.stderr
    assert "in parameter 0.weight and 3 more, first seen at step 1" in found["replicas_differ"]["message"]
    assert "not its .module" in found["replicas_differ"]["message"]


@pytest.mark.exhaustive
def test_a_restart_and_a_joined_node_change_nothing(cli, port):
    script = cli.write("""
        import os, training_program

        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        training_program.main(["refused_gradient"] if is_first else ["edited_on_one_rank", "no_set_epoch"])
    """)
    words = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--max-restarts", 1]
    env = {"PYTHONPATH": str(SUPPORT)}
    joined = cli.start(*words, "--node-rank", 1, "--nproc-per-node", 2, script, env=env)
    cli.run(
        *words, "--node-rank", 0, "--nproc-per-node", 1, "--log-dir", "logs", script, env=env, timeout=110
    ).ok()
    joined.wait().ok()
    found = {one["kind"]: one["ranks"] for one in cli.report()["findings"]}
    assert found.items() >= {"non_finite": [1], "replicas_differ": [1], "same_order": ALL}.items()
