"""A suite in MONAI's style, under rankrun's DistCall and under one that spawns fresh ranks for each test."""

import functools
import itertools
import re

from benchmarks.harness import PYTHON, Failed, Row, finished

_TESTS = 10

_SUITE = """
import unittest

import torch
import torch.distributed as dist

from {module} import DistCall


class Suite(unittest.TestCase):
{tests}
"""
_TEST = """
    @DistCall(nproc_per_node=2)
    def test_{index}(self):
        total = torch.tensor(dist.get_rank() + {index})
        dist.all_reduce(total)
        self.assertEqual(int(total), 2 * {index} + 1)
"""
_SPAWNING = """
import functools
import multiprocessing
import os
import tempfile

import torch.distributed as dist


def DistCall(nproc_per_node):
    def decorate(test):
        @functools.wraps(test)
        def spawn(case):
            os.environ["OMP_NUM_THREADS"] = "1"
            with tempfile.TemporaryDirectory() as folder:
                words = type(case), test.__name__, f"file://{folder}/store", nproc_per_node
                process = multiprocessing.get_context("spawn").Process
                ranks = [process(target=_rank, args=(*words, rank)) for rank in range(nproc_per_node)]
                for rank in ranks:
                    rank.start()
                for rank in ranks:
                    rank.join()
            assert not any(rank.exitcode for rank in ranks)

        return spawn

    return decorate


def _rank(cls, name, method, size, rank):
    dist.init_process_group("gloo", method, rank=rank, world_size=size)
    getattr(cls, name).__wrapped__(cls(name))
    dist.destroy_process_group()
"""


def rows(bench):
    (bench.folder / "spawning.py").write_text(_SPAWNING)
    tests = "".join(_TEST.format(index=index) for index in range(_TESTS))

    def suite(name, module):
        (bench.folder / f"{name}.py").write_text(_SUITE.format(module=module, tests=tests))

        @functools.cache
        def run(index):
            seconds, said = finished([PYTHON, "-m", "unittest", name], cwd=bench.folder)
            if not (ran := re.search(rf"Ran {_TESTS} tests in (\S+)s", said)) or "skipped" in said:
                raise Failed(said)
            return float(ran[1]), seconds

        return run

    def reading(run, part):
        indices = itertools.count()
        return lambda: run(next(indices))[part]

    # The tests' own time holds rankrun's one import of torch. The command's adds the test module's.
    sides = suite("suite_ours", "rankrun.compat.monai"), suite("suite_peer", "spawning")
    for part, (name, ratio) in enumerate((("as unittest times them", 10), ("the whole command", None))):
        ours, peer = (reading(side, part) for side in sides)
        title = f"{_TESTS} DistCall tests, 2 ranks, {name}"
        yield Row(title, ours, peer, "a spawn for each", ratio=ratio, runs=3, warm_up=False)
