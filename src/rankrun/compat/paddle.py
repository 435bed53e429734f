"""Stands in for Paddle's test_collective_multi_nodes.py."""

import contextlib
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["TestCollectiveAPIRunnerBase", "TestDistBase", "runtime_main"]

_INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_FIXED = {
    "FLAGS_fraction_of_gpu_memory_to_use": "0.15",
    "FLAGS_eager_delete_tensor_gb": "0.0",
    "FLAGS_call_stack_level": "2",
    "GLOG_v": "0",
    "NCCL_P2P_DISABLE": "1",
}
_VERBOSE = {"GLOG_v": "0", "GLOG_logtostderr": "1", "GLOO_LOG_LEVEL": "TRACE"}

_kept: set[str] = set()  # the log folders of failed tests


class TestCollectiveAPIRunnerBase:
    """A worker's file subclasses this, and passes the class to `runtime_main`."""

    def check_pass(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define check_pass.")

    def run_trainer(self, *args: Any, **kwargs: Any) -> None:
        self.check_pass(*args, **kwargs)


def runtime_main(test_class: type[TestCollectiveAPIRunnerBase], col_type: str | None = None) -> None:
    """The last line of a worker's file."""
    test_class().run_trainer(static_mode=0)


class _TimedOut(subprocess.TimeoutExpired):
    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.output}"


class TestDistBase(unittest.TestCase):
    """A test case whose `check_with_place` runs a worker's file."""

    _time_limit: float = 240

    def setUp(self) -> None:
        self._trainers = 4
        self._init_env()

    def _init_env(self) -> None:
        self._python_interp = sys.executable
        self.temp_dir = tempfile.TemporaryDirectory()

    def check_with_place(
        self,
        model_file: str | os.PathLike[str],
        backend: str = "nccl",
        static_mode: bool = False,
        check_error_log: bool = False,
        need_envs: Mapping[str, str] = {},
        eager_mode: bool = True,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] = {},
    ) -> None:
        """Run the file on a worker for each GPU, or on one. Their logs are `temp_dir`'s workerlog.N.

        Raises RuntimeError if one fails and subprocess.TimeoutExpired after 240 s, and then keeps the logs.
        As in Paddle, `static_mode`, `eager_mode`, `args` and `kwargs` have no effect.
        """
        from rankrun._model.report import JobFailed
        from rankrun.compat import _paddle  # late, since every worker imports this module

        env = {name: os.environ.get(name, "") for name in _INHERITED}
        env |= {**_FIXED, "BACKEND": backend, **need_envs, **(_VERBOSE if check_error_log else {})}
        logs = self.temp_dir
        self.addCleanup(_remove_unless_kept, logs)
        outcome = _paddle.launch(
            os.fsdecode(model_file), env, self._python_interp, logs.name, self._time_limit
        )
        if outcome.report.status == "ok":
            return
        _keep(logs)
        text = f"{_paddle.tails(outcome.report, logs.name)}{outcome.text}"
        if outcome.report.status == "timeout":
            raise _TimedOut([self._python_interp, os.fsdecode(model_file)], self._time_limit, text)
        raise JobFailed(outcome.report, f"test failed!\n{text}")


def _keep(logs: "tempfile.TemporaryDirectory[str]") -> None:
    """Stops the folder from removing itself when it is freed.

    Only `cleanup` does that, so it is called while the files are out of its way.
    """
    aside = f"{logs.name}.kept"
    with contextlib.suppress(OSError):  # the test's failure matters more than its logs
        os.rename(logs.name, aside)
        logs.cleanup()
        os.rename(aside, logs.name)
    _kept.add(logs.name)


def _remove_unless_kept(logs: "tempfile.TemporaryDirectory[str]") -> None:
    if logs.name not in _kept:
        logs.cleanup()
