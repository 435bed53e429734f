"""MultiProcessTestCase gives a suite the results that torch's does, and a failure its true cause."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.timeout(900)]

PROGRAMS = Path(__file__).parents[1] / "programs"
NOT_PASSED = {
    "Endings.test_crash": "failures",
    "Endings.test_expected_failure": "expectedFailures",
    "Endings.test_gpus": "skipped",
    "Endings.test_rank_1_fails": "errors",
    "Endings.test_rank_1_is_killed": "errors",
    "Endings.test_rank_1_skips": "errors",
    "Endings.test_set_up_fails": "errors",
    "Endings.test_skip": "skipped",
    "Endings.test_time_out": "errors",
    "Endings.test_wrong_code": "failures",
}


def run_suite(cli, **env):
    if version("torch").startswith("2.6."):
        pytest.skip("this torch has other rules for exit codes")
    cli.write((PROGRAMS / "torch_suite.py").read_text(), "torch_suite.py")
    done = cli.python(
        cli.write((PROGRAMS / "outcomes.py").read_text()), "torch_suite", env=env, timeout=800
    ).ok()
    outcomes = json.loads((cli.folder / "outcomes.json").read_text())
    assert {name: kind for name, (kind, _) in outcomes.items() if kind != "passed"} == NOT_PASSED, outcomes
    assert len(outcomes) == 21
    return {name.removeprefix("Endings.test_"): text for name, (_, text) in outcomes.items()}, done


def test_a_suite_has_torchs_results_with_their_true_causes(cli, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("stores")
    texts, done = run_suite(cli, TMPDIR=str(scratch))
    for name, parts in {
        "crash": ["Root cause: rank 0", "SIGSEGV", "signal.raise_signal(signal.SIGSEGV)"],
        "gpus": ["Need at least 8"],
        "rank_1_fails": ["Root cause: rank 1", "raised AssertionError", "Tensor-likes are not equal"],
        "rank_1_is_killed": ["Root cause: rank 1", "killed by SIGKILL"],
        "rank_1_skips": ["Root cause: rank 1", "skipped the test (alone) while"],
        "set_up_fails": ["LookupError: -15"],
        "skip": ["not today"],
        "time_out": ["timed out", "time.sleep(600)", "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT"],
        "wrong_code": ["Rank 0 exited with code 7"],
    }.items():
        assert all(part in texts[name] for part in parts), texts[name]
    assert "Connection" not in texts["rank_1_fails"] and "Caught exception" not in done.stderr
    assert (
        done.stderr.count("outlives_rank_1 passes only because") == 1 and "exited with code 3" in done.stderr
    )
    first, second, third = (file.read_text() for file in sorted(cli.folder.glob("template-*")))
    assert first == second != third, "only a variable that the import reads costs a new template"
    assert not any(file.stat().st_size for file in scratch.glob("tmp*")), "a store's file has stayed"


@pytest.mark.exhaustive
def test_those_results_are_torchs(cli):
    run_suite(cli, HARNESS="torch.testing._internal.common_distributed")


MIXED = """
    import torch
    from rankrun.compat.torch_testing import MultiProcessTestCase
    from torch.testing._internal.common_utils import run_tests
    from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

    class Mixed(MultiProcessTestCase, DTensorTestBase):
        world_size = 2

        @with_comms
        def test_has_a_group(self):
            print("one of", torch.distributed.get_world_size())

    def make_class():
        class Local(Mixed):
            pass
        return Local

    Made = make_class()

    if __name__ == "__main__":
        run_tests()
"""


@pytest.mark.parametrize("runner", [[], ["-m", "pytest", "-rP"]], ids=["run_tests", "pytest"])
def test_it_goes_among_the_bases_of_torchs_subclass_and_refuses_a_local_class(cli, runner):
    # Where CI is set, run_tests wants a package for XML reports.
    done = cli.python(*runner, cli.write(MIXED, "test_mixed.py"), env={"CI": None}, timeout=600)
    said = done.stdout + done.stderr
    assert said.count("one of 2") == 2, done
    assert "Define the class at the top of its module" in said
    assert ("1 failed, 1 passed" if runner else "FAILED (errors=1)") in said


def test_a_script_with_no_guard_does_not_pass_without_running(cli):
    code = """
        import unittest
        from rankrun.compat.torch_testing import MultiProcessTestCase

        class Unguarded(MultiProcessTestCase):
            world_size = 1

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test(self):
                pass

        unittest.main()
    """
    done = cli.python(cli.write(code), timeout=600)
    assert done.returncode == 1 and "Put the call that runs the tests below" in done.stderr, done
