"""Tests in the style of torch's own. HARNESS names the module that MultiProcessTestCase comes from."""

import importlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
import unittest
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize, run_tests

HARNESS = os.environ.get("HARNESS", "rankrun.compat.torch_testing")
MultiProcessTestCase = importlib.import_module(HARNESS).MultiProcessTestCase

AT_IMPORT = os.environ.get("FROM_SETUP")
touched = []


class Pair(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self.prepare()
        self._spawn_processes()

    def prepare(self):
        pass

    def meet(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)

    def add_up(self):
        value = torch.tensor([self.rank + 1.0])
        dist.all_reduce(value)
        self.assertEqual(value, torch.tensor([3.0 + 1e-7]))


@instantiate_parametrized_tests
class Passing(Pair):
    def prepare(self):
        assert self.rank == self.MAIN_PROCESS_RANK
        self.in_set_up = True
        touched.append("caller")

    def tearDown(self):
        assert [(one.exitcode, one.is_alive()) for one in self.processes] == [(0, False)] * 2
        assert [Path(f"pid-{rank}").read_text() for rank in range(2)] == [str(p.pid) for p in self.processes]
        super().tearDown()

    @parametrize("turn", [1, 2])
    def test_is_new(self, turn):
        Path(f"pid-{self.rank}").write_text(str(os.getpid()))
        assert not touched and not hasattr(self, "in_set_up") and not hasattr(torch, "left_over")
        assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "LEFT_OVER"} & set(os.environ)
        assert torch.get_default_dtype() == torch.float32 and not dist.is_initialized()
        assert multiprocessing.get_start_method() == "spawn"
        assert multiprocessing.current_process().name == f"process {self.rank}"
        if torch.__version__ >= (2, 9):
            assert (torch.initial_seed(), random.random()) == (1234, random.Random(1234).random())
        self.meet()
        self.add_up()
        touched.append(turn)
        torch.left_over = os.environ["LEFT_OVER"] = "1"
        torch.set_default_dtype(torch.float64)


class Variables(Pair):
    def setUp(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        given = {"FROM_SETUP": self._testMethodName, "WORLD_SIZE": "2"}
        given |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if "native" in self._testMethodName:
            given["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
        with mock.patch.dict(os.environ, given):
            super().setUp()

    def check(self, level):
        assert (AT_IMPORT, dist.get_debug_level()) == (self._testMethodName, level)
        dist.init_process_group("gloo", rank=self.rank)
        self.add_up()
        Path(f"template-{self._testMethodName}").write_text(str(id(torch.Tensor)))

    def test_a(self):
        self.check(dist.DebugLevel.OFF)

    def test_b(self):
        self.check(dist.DebugLevel.OFF)

    def test_read_by_native_code_at_import(self):
        self.check(dist.DebugLevel.INFO)


class OwnRun(Pair):
    destroy_pg_upon_exit = False

    @classmethod
    def _run(cls, rank, test_name, file_name, pipe, **kwargs):
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        self.meet()
        self.run_test(test_name, pipe)
        self.add_up()
        dist.destroy_process_group()

    def test_has_a_group(self):
        self.add_up()


class Forked(Pair):
    def setUp(self):
        MultiProcessTestCase.setUp(self)
        touched.append("before the fork")
        # These processes are torch's own, and two of its stores that close at once can both leave the file.
        self.addCleanup(Path(self.file_name).unlink, missing_ok=True)
        if hasattr(self, "_fork_processes"):
            self._fork_processes()
        else:  # torch has dropped it
            self._start_processes(multiprocessing.get_context("fork").Process)

    def test_sees_the_caller(self):
        assert "before the fork" in touched
        self.meet()
        self.add_up()


class Endings(Pair):
    def prepare(self):
        name = self._testMethodName
        if name == "test_unchecked":
            self.skip_return_code_checks = [self.test_unchecked.__wrapped__]
        if name == "test_expected_code":
            self.special_return_code_checks = {self.test_expected_code.__wrapped__: 7}

    def setUp(self):
        super().setUp()
        if self._testMethodName == "test_time_out":
            common_distributed.TIMEOUT_OVERRIDE["test_time_out"] = 1
            while not all(Path(f"asleep-{rank}").exists() for rank in range(2)):
                time.sleep(0.05)  # the clock starts after setUp
        if self._testMethodName == "test_set_up_fails":
            if HARNESS.startswith("torch"):  # nothing else would end it
                self.processes[1].kill()
            self.processes[0].terminate()
            self.processes[0].join()
            raise LookupError(self.processes[0].exitcode)

    @common_distributed.skip_if_lt_x_gpu(8)
    def test_gpus(self):
        raise AssertionError

    def test_skip(self):
        self.skipTest("not today")

    def test_rank_1_fails(self):
        self.meet()
        try:
            self.assertEqual(torch.tensor([self.rank]), torch.tensor([0]))
            dist.barrier()
        finally:
            dist.destroy_process_group()

    @unittest.expectedFailure
    def test_expected_failure(self):
        raise ValueError

    def test_rank_1_is_killed(self):
        self.meet()
        self.add_up()
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    def test_rank_1_skips(self):
        self.meet()
        self.add_up()
        if self.rank == 1:
            self.skipTest("alone")
        dist.barrier()

    def test_rank_0_outlives_rank_1(self):
        self.meet()
        self.add_up()
        if self.rank == 1:
            os._exit(3)
        with self.assertRaises(RuntimeError):
            dist.barrier()
        time.sleep(1)  # any other job would have been stopped by now

    def test_group_is_freed_while_a_peer_runs(self):
        self.meet()
        self.add_up()
        if self.rank == 1:
            touched.append(weakref.ref(dist.group.WORLD, lambda _: os.mkdir("freed")))
        while self.rank == 0 and not os.path.exists("freed"):
            time.sleep(0.05)

    def test_unchecked(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def test_expected_code(self):
        sys.exit(7)

    def test_wrong_code(self):
        sys.exit(7)

    def test_crash(self):
        if self.rank == 0:
            signal.raise_signal(signal.SIGSEGV)

    def test_time_out(self):
        Path(f"asleep-{self.rank}").touch()
        time.sleep(600)

    def test_set_up_fails(self):
        time.sleep(600)


if __name__ == "__main__":
    run_tests()
