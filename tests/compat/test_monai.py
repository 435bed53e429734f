"""MONAI's DistCall, DistTestCase and TimedCall."""

import json
import pickle
import re
import sys

import pytest

from rankrun.compat import monai


@pytest.fixture(scope="module")
def outcomes(run_suite):
    return run_suite("monai_suite")[0]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(("group", "count"), [("Good", 12), ("Timed", 7)])
def test_good_tests_pass(outcomes, group, count):
    chosen = {
        name: end for name, end in outcomes.items() if name.startswith(group) and name != "Timed.test_skip"
    }
    assert {name: text for name, (kind, text) in chosen.items() if kind != "passed"} == {}
    assert len(chosen) == count


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("same_name", "AssertionError: 3 != 4"),
        ("error", r"KeyError: 'no such label'.*[Rr]ank 2.*in test_error"),
        ("killed", "rank 1 .*SIGKILL"),
        ("silent_exit", "rank 1 .*status 0"),
        ("slow_collective", "[Tt]imed out|timeout"),
    ],
)
def test_a_failure_is_the_ranks_own(outcomes, name, told):
    kind, text = outcomes[f"Bad.test_{name}"]
    assert kind == "failures"
    assert re.search(f"(?s)AssertionError: Distributed call failed: .*(?:{told})", text), text


@pytest.mark.slow
@pytest.mark.torch
def test_a_skip_is_a_skip(outcomes):
    assert outcomes["Bad.test_skip_on_one_rank"] == ["skipped", "no data here"]
    assert outcomes["Bad.test_skip_decorator"] == ["skipped", "not today"]
    assert outcomes["Timed.test_skip"] == ["skipped", "from the child"]
    assert outcomes["Bad.test_expected"][0] == "expectedFailures"


@pytest.mark.torch
def test_under_pytest(cli):
    source = """
        import os, pytest
        from rankrun.compat.monai import DistCall, DistTestCase

        class Case(DistTestCase):
            @DistCall(nproc_per_node=2)
            def test_passes(self):
                assert os.environ["WORLD_SIZE"] == "2"

            @DistCall(nproc_per_node=2)
            def test_fails(self):
                self.assertEqual(os.environ["RANK"], "0")

            @DistCall(nproc_per_node=2)
            def test_skips(self):
                pytest.skip("no data")
    """
    done = cli.python("-m", "pytest", "-q", "--import-mode=importlib", cli.write(source, "test_it.py"))
    assert "1 failed, 1 passed, 1 skipped" in done.stdout, done
    assert "Distributed call failed: AssertionError: '1' != '0'" in done.stdout


@pytest.mark.torch
def test_on_two_nodes(cluster, cli, programs, tmp_path):
    programs("outcomes.py", "monai_nodes.py")
    started = []
    for index, node in enumerate(cluster.nodes[:2]):
        (tmp_path / node).mkdir()
        prefix = cluster.command(node, [], {"NODE_RANK": str(index)})
        words = [sys.executable, tmp_path / "outcomes.py", "monai_nodes"]
        started.append(cli.start(command=words, prefix=prefix, cwd=tmp_path / node))
    for node, process in zip(cluster.nodes, started, strict=False):
        process.wait().ok()
        good, bad, skipped = json.loads((tmp_path / node / "outcomes.json").read_text()).values()
        assert (good, skipped) == (["passed", ""], ["skipped", "no data here"])
        assert re.search("(?s)Distributed call failed: .*rank 3 on node2.*no such label", bad[1]), bad


@pytest.mark.parametrize("arguments", [{"nnodes": 0}, {"nproc_per_node": 0}, {"timeout": -1}])
def test_a_bad_count_is_refused_at_once(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        monai.DistCall(**arguments)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("arguments", "named"), [({}, "master_port"), ({"master_port": 1234, "node_rank": 2}, "node_rank")]
)
def test_several_nodes_need_a_port_and_a_place(arguments, named):
    with pytest.raises(ValueError, match=named):
        monai.DistCall(nnodes=2, **arguments)(print)()


def test_a_running_case_can_be_pickled():
    case = monai.DistTestCase()
    case._outcome, case.data = sys.stdout, [1]
    assert pickle.loads(pickle.dumps(case)).data == [1]
    assert case._outcome is sys.stdout
