"""ModelScope's DistributedTestCase."""

import os
import re
import shlex
import signal
import sys
import threading
import time
import unittest
from fractions import Fraction

import pytest
from support.running import RANKRUN

import rankrun
from rankrun.compat.modelscope import DistributedTestCase

OTHER_LAUNCHER = f"GIVEN=yes {shlex.quote(RANKRUN[0])} -n 2"
either_launcher = pytest.mark.parametrize(
    "how", [{}, {"dist_start_cmd": OTHER_LAUNCHER}], ids=["own", "other"]
)


@pytest.fixture
def case():
    class Case(DistributedTestCase):
        pass

    yield Case()
    Case.doClassCleanups()


def echo(*args, **kwargs):
    return int(os.environ["RANK"]), args, kwargs


@either_launcher
def test_any_picklable_argument_arrives(case, how):
    got = []
    result = case.start(echo, 2, got.append, True, "it's", Fraction(1, 3), when={1: b"\0"}, **how)
    assert result == [(rank, ("it's", Fraction(1, 3)), {"when": {1: b"\0"}}) for rank in (0, 1)]
    assert got[0] is result


@either_launcher
def test_by_default_only_rank_0_gives_a_result(case, how):
    got = []
    only_first = lambda: "first" if os.environ["RANK"] == "0" else threading.Lock()  # noqa: E731
    assert case.start_with_torch(only_first, num_gpus=2, assert_callback=got.append, **how) == "first"
    assert got == ["first"]


@either_launcher
def test_the_variables(case, how):
    env = case.start(lambda: dict(os.environ), 2, **how)
    assert env["NCCL_P2P_DISABLE"] == "1"
    assert env["PYTHONPATH"].split(os.pathsep)[-1] == os.path.dirname(__file__)
    assert env.get("GIVEN") == ("yes" if how else None)


@either_launcher
def test_an_error_is_reported_as_itself(case, how):
    def crash():
        if os.environ["RANK"] == "1":
            raise KeyError("no such label")
        time.sleep(600)

    with pytest.raises(AssertionError, match=r"(?si)crash failed.*rank 1.*in crash.*no such label") as raised:
        case.start(crash, 2, pytest.fail, **how)
    assert isinstance(raised.value, rankrun.JobFailed)
    assert isinstance(raised.value.__cause__, KeyError)


@either_launcher
def test_a_killed_rank_is_reported(case, how):
    with pytest.raises(AssertionError, match="SIGKILL"):
        case.start(lambda: os.environ["RANK"] == "1" and os.kill(os.getpid(), signal.SIGKILL), 2, **how)


@either_launcher
def test_a_skip_is_a_skip(case, how):
    with pytest.raises(unittest.SkipTest, match="no data"):
        case.start(lambda: unittest.TestCase().skipTest("no data"), 2, **how)


def test_the_callbacks_failure_is_the_tests(case):
    with pytest.raises(AssertionError, match=r"^1 != 2"):
        case.start(lambda: 1, 1, lambda value: case.assertEqual(value, 2))


@pytest.mark.parametrize(
    ("command", "told"), [(sys.executable, "no result from rank 1"), ("no-such-launcher", "code 127")]
)
def test_a_command_that_starts_too_few_ranks(case, command, told):
    with pytest.raises(AssertionError, match=told):
        case._start(command, lambda: 1, 2, save_all_ranks=True)


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ((echo, 0), ValueError, "num_gpus"),
        (("echo", 1), TypeError, "func"),
        ((echo, "2"), ValueError, "num_gpus"),
    ],
)
def test_bad_arguments(case, arguments, error, named):
    with pytest.raises(error, match=re.escape(named)):
        case.start(*arguments)


def test_clean_tmp(case, tmp_path):
    (tmp_path / "folder/inner").mkdir(parents=True)
    (tmp_path / "kept").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("kept")
    case.clean_tmp([tmp_path / name for name in ("folder", "file", "link", "missing")])
    assert os.listdir(tmp_path) == ["kept"]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "command", [None, f"{sys.executable} -m torch.distributed.launch --nproc_per_node=2"]
)
def test_the_function_starts_its_own_group(case, command):
    def add():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        dist.destroy_process_group()
        return int(value)

    assert case._start(command, add, 2, None, True) == [3, 3]
