"""The cost of one more test on two ranks, and of a whole suite, beside torch's own harnesses."""

import functools
import json
import os
import statistics
from itertools import pairwise

from benchmarks.harness import PYTHON, Failed, Row, finished, timed

# Times whole tests from the pytest process, so start-up and collection are left out for both sides.
CONFTEST = """
import json, time, pytest

moments, sizes = [], []

@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    yield
    moments.append(time.perf_counter())
    if item.config.getoption("census") and len(moments) % 100 == 0:
        import psutil

        helpers = psutil.Process().children(recursive=True)
        descriptors = sum(process.num_fds() for process in [psutil.Process(), *helpers])
        sizes.append([sum(process.memory_info().rss for process in helpers), descriptors])

def pytest_addoption(parser):
    parser.addoption("--census", action="store_true")

def pytest_sessionfinish():
    with open("measured.json", "w") as file:
        json.dump([moments, sizes], file)
"""
BODY = """
import pytest, torch, torch.distributed as dist

def all_reduce(self):
    value = torch.ones(4)
    dist.all_reduce(value)
    assert value.tolist() == [2] * 4
"""
FRESH = "@pytest.mark.ranks(2)\nclass TestSum:\n    test = all_reduce\n"
REUSED = "@pytest.mark.ranks(2, reuse=True)\nclass TestSum:\n    test = all_reduce\n"
SPAWNED = """
from torch.testing._internal import common_distributed

class TestSum(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test(self):
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        all_reduce(self)
        dist.destroy_process_group()
"""
CONTINUOUS = """
from torch.testing._internal import common_distributed

class TestSum(common_distributed.MultiProcContinuousTest):
    world_size = 2
    backend_str = classmethod(lambda cls: "gloo")
    test = all_reduce
"""
SWITCHED = """
import torch
import torch.distributed as dist
from {module} import MultiProcessTestCase
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize, run_tests

@instantiate_parametrized_tests
class TestSum(MultiProcessTestCase):
    world_size = {size}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    @parametrize("number", range({count}))
    def test(self, number):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        value = torch.full((4,), number)
        dist.all_reduce(value)
        self.assertEqual(value, torch.full((4,), number * self.world_size))

if __name__ == "__main__":
    run_tests()
"""
COPIES = """
def copy(test):
    return lambda self: test(self)

for number in range({count}):
    setattr(TestSum, f"test_{{number:04}}", copy(TestSum.test))
del TestSum.test
"""


def rows(bench):
    for size in (2, 4):  # the second is torch's default
        whole = functools.partial(_whole_command, bench.folder, size, 5 if bench.quick else 50)
        yield Row(
            f"{whole.args[-1]} MultiProcessTestCase tests, {size} ranks, the whole command",
            ours=functools.partial(whole, "rankrun.compat.torch_testing"),
            peer=functools.partial(whole, "torch.testing._internal.common_distributed"),
            peer_name="torch's own class",
            ratio=None if bench.quick else 20,
            runs=1,  # the peer's takes minutes
            warm_up=False,
        )
    cost = functools.partial(cost_of_a_test, bench.folder)
    yield Row(
        "One more test, 2 fresh ranks",
        ours=lambda: cost(FRESH, 100),
        peer=lambda: cost(SPAWNED, 1),
        peer_name="MultiProcessTestCase",
        ratio=50,
        runs=4,
        warm_up=False,
    )
    yield Row(
        "The same with another native library loaded",
        ours=lambda: cost(f"import psutil\n{FRESH}", 10),
        peer=lambda: cost(f"import psutil\n{SPAWNED}", 1),
        peer_name="MultiProcessTestCase",
        runs=4,
        warm_up=False,
    )
    yield Row(
        "One more test, 2 reused ranks",
        ours=lambda: cost(REUSED, 300),
        peer=lambda: cost(CONTINUOUS, 300),
        peer_name="MultiProcContinuousTest",
        ratio=1,
        runs=9,
        warm_up=False,
    )
    count = 400 if bench.quick else 2000
    long_suite = []

    def growth(figure):
        if not long_suite:
            long_suite.extend(_session(bench.folder, FRESH, count, "--census"))
        return figure(*long_suite)

    for name, figure, limit in (
        ("time a test", _time_growth, 1.2),
        ("helpers' memory", lambda _, sizes: sizes[-1][0] / sizes[0][0], 1.05),
        ("descriptors", lambda _, sizes: sizes[-1][1] / sizes[0][1], 1.0),
    ):
        title = f"{count:,} tests, end over start: {name}"
        yield Row(title, lambda figure=figure: growth(figure), limit=limit, runs=1, unit="x", warm_up=False)


def cost_of_a_test(folder, harness, count):
    """Leaves out the first test, which also starts the harness, and the last, which stops it."""
    moments, _ = _session(folder, harness, count + 2)
    return (moments[-2] - moments[0]) / count


def _whole_command(folder, size, count, module):
    (folder / "switched.py").write_text(SWITCHED.format(module=module, size=size, count=count))
    seconds, said = finished(["env", "-u", "CI", PYTHON, "switched.py"], cwd=folder, timeout=1800)
    if f"Ran {count} tests" not in said or "skipped" in said:
        raise Failed(said)
    return seconds


def _time_growth(moments, _):
    gaps = [later - earlier for earlier, later in pairwise(moments)]
    part = len(gaps) // 4
    return statistics.median(gaps[-part:]) / statistics.median(gaps[:part])


def _session(scratch, harness, count, *words):
    folder = scratch / "suite"
    folder.mkdir(exist_ok=True)
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_sum.py").write_text(BODY + harness + COPIES.format(count=count))
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    timed([PYTHON, "-m", "pytest", "-p", "rankrun", "-q", *words], cwd=folder, env=env, timeout=1200)
    moments, sizes = json.loads((folder / "measured.json").read_text())
    if len(moments) != count:
        raise Failed(f"{len(moments)} tests ran, not {count}")
    return moments, sizes
