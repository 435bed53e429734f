"""Tests as MONAI writes them. Many fail on purpose."""

import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from rankrun.compat.monai import DistCall, DistTestCase, TimedCall

LOCK = threading.Lock()  # cannot be pickled, so a test that uses it must be found by name


def total():
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return int(value)


def expand(cases):
    """Does to a class what parameterized.expand does."""

    def decorate(test):
        for index, case in enumerate(cases):
            one = functools.wraps(test)(lambda self, case=case: test(self, *case))
            del one.__wrapped__
            one.__name__ = f"{test.__name__}_{index}"
            sys._getframe(1).f_locals[one.__name__] = one

    return decorate


class Good(DistTestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.set_up_by = os.getpid()

    def enterContext(self, manager):
        self.addCleanup(manager.__exit__, None, None, None)
        return manager.__enter__()

    @DistCall(nproc_per_node=3)
    def write_ranks(self):
        self.assertNotEqual(self.set_up_by, os.getpid())
        (self.folder / str(dist.get_rank())).write_text(str(total()))
        return "ignored"

    def test_ranks_share_set_up(self):
        self.assertIsNone(self.write_ranks())
        self.assertEqual(
            {file.name: file.read_text() for file in self.folder.iterdir()}, dict.fromkeys("012", "6")
        )

    @DistCall(1, 2, verbose=True, backend="gloo")
    def test_variables(self):
        rank = str(dist.get_rank())
        wanted = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
        wanted |= {"OMP_NUM_THREADS": "1", "TORCH_NCCL_BLOCKING_WAIT": "1"}
        wanted |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "ALL"}
        self.assertEqual({name: os.environ.get(name) for name in wanted}, wanted)

    @DistCall(nproc_per_node=2, init_method="no_init")
    def test_no_init(self):
        self.assertFalse(dist.is_initialized())
        self.assertNotIn("NCCL_DEBUG", os.environ)
        dist.init_process_group("gloo")
        self.assertEqual(total(), 3)
        dist.destroy_process_group()

    @DistCall(nproc_per_node=2)
    def test_a_proxy_goes_from_rank_to_rank(self):
        box = [self.enterContext(multiprocessing.Manager()).list() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(box)
        box[0].append(dist.get_rank())
        dist.barrier()
        self.assertEqual(sorted(box.pop()), [0, 1])
        dist.barrier()

    def test_the_callers_proxy_reaches_ranks_and_timed_calls(self):
        shared = self.enterContext(multiprocessing.Manager()).list()
        DistCall(nproc_per_node=2)(lambda: shared.append(dist.get_rank()))()
        TimedCall()(lambda: shared.append(2))()
        self.assertEqual(sorted(shared), [0, 1, 2])

    def test_file_method(self):
        test = DistCall(nproc_per_node=2, init_method=f"file://{self.folder}/store")
        test(lambda: self.assertTrue((self.folder / "store").exists() and total() == 3))()

    @expand([(1,), (2,)])
    @DistCall(nproc_per_node=2)
    def test_expanded(self, factor):
        with LOCK:
            self.assertEqual(total() * factor, 3 * factor)

    @DistCall(nproc_per_node=2)
    @mock.patch("os.getcwd", return_value="patched")
    def test_above_a_patch(self, _):
        self.assertEqual(os.getcwd(), "patched")

    @DistCall(nproc_per_node=2, timeout=1)
    def test_longer_than_its_timeout(self):
        time.sleep(1.2)

    @DistCall(nproc_per_node=2)
    def test_same_name(self):
        self.assertEqual(total(), 3)

    @TimedCall(seconds=120)
    @DistCall(nproc_per_node=2)
    def test_below_a_timed_call(self):
        with LOCK:
            self.assertEqual(total(), 3)


class Bad(DistTestCase):
    @DistCall(nproc_per_node=2)
    def test_same_name(self):
        self.assertEqual(total(), 4)

    @DistCall(nproc_per_node=3, timeout=600)
    def test_error(self):
        if dist.get_rank() == 2:
            raise KeyError("no such label")
        total()

    @DistCall(nproc_per_node=2, timeout=600)
    def test_killed(self):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    @DistCall(nproc_per_node=2, timeout=600)
    def test_silent_exit(self):
        if dist.get_rank() == 1:
            os._exit(0)
        total()

    @DistCall(nproc_per_node=2, timeout=1)
    def test_slow_collective(self):
        if dist.get_rank() == 1:
            time.sleep(600)
        total()

    @DistCall(nproc_per_node=2, timeout=600)
    def test_skip_on_one_rank(self):
        if dist.get_rank() == 1:
            self.skipTest("no data here")
        total()

    @DistCall(nproc_per_node=2)
    @unittest.skip("not today")
    def test_skip_decorator(self):
        pass

    @unittest.expectedFailure
    @DistCall(nproc_per_node=2)
    def test_expected(self):
        self.fail()


@TimedCall(seconds=30)
def describe(*args, **kwargs):
    logging.getLogger(__name__).debug("in the child")
    return os.getpid(), "RANK" in os.environ, args, kwargs


class Timed(DistTestCase):
    def test_result(self):
        pid, *rest = describe(1, body=2)
        self.assertNotEqual(pid, os.getpid())
        self.assertEqual(rest, [False, (1,), {"body": 2}])

    def test_overrun(self):
        with self.assertRaisesRegex(multiprocessing.TimeoutError, "did not finish in 0.2 s"):
            TimedCall(0.2)(lambda: time.sleep(600))()

    def test_overrun_waited_for(self):
        with tempfile.TemporaryDirectory() as folder:
            slow = TimedCall(0.1, force_quit=False)(lambda: time.sleep(0.5) or Path(folder, "end").touch())
            with self.assertWarns(UserWarning), self.assertRaises(multiprocessing.TimeoutError):
                slow()
            self.assertEqual(os.listdir(folder), ["end"])

    def test_an_error_outranks_the_overrun(self):
        with (
            self.assertWarns(UserWarning),
            self.assertRaisesRegex(RuntimeError, "(?s)Traceback.*by zero") as it,
        ):
            TimedCall(0.1, force_quit=False)(lambda: time.sleep(0.5) or 1 / 0)()
        self.assertIsInstance(it.exception.__cause__, ZeroDivisionError)

    def test_silent_death(self):
        for code in (0, 3):
            with self.assertRaises(RuntimeError):
                TimedCall()(lambda code=code: os._exit(code))()

    def test_a_breakpoint_finds_no_input(self):
        with self.assertRaisesRegex(RuntimeError, "bdb.BdbQuit|SystemExit: 1"):  # the second from Python 3.14
            TimedCall()(lambda: [breakpoint(), os.getpid()])()

    def test_skip_timing(self):
        self.assertIs(TimedCall(skip_timing=True)(total), total)

    @TimedCall()
    def test_skip(self):
        self.skipTest("from the child")
