"""Stands in for DistributedTestCase of modelscope.utils.test_utils, and for EasyCV's twin."""

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
import unittest
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_whole
from rankrun._driver.api import RankPool
from rankrun._launcher import packing
from rankrun._launcher.calls import Dispatcher
from rankrun._model.options import Options
from rankrun._model.report import JobFailed, Report
from rankrun._model.stack_groups import name_ranks
from rankrun._plan.options import checked
from rankrun.compat import _modelscope
from rankrun.compat._commands import plain_command

__all__ = ["DistributedTestCase"]

_Function = Callable[..., Any]
_Call = tuple[_Function, tuple[Any, ...], dict[str, Any], bool]

# They keep the imports warm until the tests of their class are over.
_pools: defaultdict[type, RankPool] = defaultdict(RankPool)


class _RunFailed(JobFailed, AssertionError):
    """A JobFailed that test runners count as a failure, as they did the original's assertion."""


class DistributedTestCase(unittest.TestCase):
    """A test case whose `start` runs a function on several ranks."""

    def start(
        self,
        func: _Function,
        num_gpus: int,
        assert_callback: Callable[[Any], object] | None = None,
        save_all_ranks: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call `func(*args, **kwargs)` on `num_gpus` ranks. It starts the process group itself.

        Gives `assert_callback`, and returns, rank 0's value, or with `save_all_ranks` a list in rank order.
        The keyword `dist_start_cmd` is a shell command that launches the ranks in rankrun's place.
        """
        command = kwargs.pop("dist_start_cmd", None)
        return self._start(command, func, num_gpus, assert_callback, save_all_ranks, *args, **kwargs)

    start_with_torch = start

    def _start(
        self,
        dist_start_cmd: str | None,
        func: _Function,
        num_gpus: int,
        assert_callback: Callable[[Any], object] | None = None,
        save_all_ranks: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not callable(func):
            raise TypeError(f"func must be a function, not {type(func).__name__}.")
        if not is_whole(num_gpus) or num_gpus < 1:
            raise UsageError(f"num_gpus counts the ranks, so it must be 1 or more, not {num_gpus!r}.")
        call, env = (func, args, kwargs, bool(save_all_ranks)), _variables(func)
        if dist_start_cmd:
            results = _by_command(dist_start_cmd, call, num_gpus, env)
        else:
            pool = _pools[type(self)]
            self.addClassCleanup(pool.close)
            dispatcher = Dispatcher(
                pool, checked(Options(num_gpus, env=env)), keep_template=True, key=(num_gpus, *env.items())
            )
            outcome, results = dispatcher.run_function(None, _modelscope.call, call, {})
            if outcome.report.status != "ok":
                _fail(func, outcome.report, outcome.text, packing.rebuilt(outcome.exception))
        result = results if save_all_ranks else results[0]
        if assert_callback:
            assert_callback(result)
        return result

    def clean_tmp(self, tmp_file_list: Iterable[str | os.PathLike[str]]) -> None:
        """Remove these files and folders, where they exist."""
        for path in tmp_file_list:
            with contextlib.suppress(FileNotFoundError):
                (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def _variables(func: _Function) -> dict[str, str]:
    file = getattr(getattr(func, "__code__", None), "co_filename", "")
    folder = os.path.dirname(os.path.abspath(file)) if os.path.isfile(file) else ""
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), folder)))
    return {"NCCL_P2P_DISABLE": "1", **({"PYTHONPATH": path} if path else {})}


def _by_command(command: str, call: _Call, count: int, env: Mapping[str, str]) -> list[Any]:
    func, all_ranks = call[0], call[3]
    payload, _ = packing.pack(_modelscope.call, call, {}, Options(cold=True), None)
    with tempfile.TemporaryDirectory(prefix="rankrun-") as name, RankPool() as pool:
        folder = Path(name)
        (folder / _modelscope.CALL).write_bytes(payload)
        path = ascii([os.path.abspath(entry) for entry in sys.path])
        (folder / "run.py").write_text(_modelscope.SCRIPT.format(path=path), encoding="ascii")
        words = [str(folder / "run.py"), f"--save_all_ranks={all_ranks}", f"--save_file={folder / 'result'}"]
        shell = ["/bin/sh", "-c", f"{command.strip()} {shlex.join(words)}"]
        outcome = pool.run(plain_command(shell, Options(env=env, label=False, leftovers="kill")))
        heard = _modelscope.hear(folder)
    if heard.failures:
        failed, exception = heard.failures[0]
        text = f"Rank {failed.rank}: {failed.message}\n\n{failed.traceback}"
        _fail(func, outcome.report, text, packing.rebuilt(exception))
    if outcome.report.status != "ok":
        told = "\n".join(f"{cause.message}\n\n{cause.traceback}" for cause in outcome.report.causes)
        _fail(func, outcome.report, f"The command `{command}` {told}", None)
    wanted = range(count if all_ranks else 1)
    if silent := [rank for rank in wanted if rank not in heard.results]:
        text = (
            f"`{command}` ended with no result from {name_ranks(silent)}. It must start {count} ranks here."
        )
        _fail(func, outcome.report, text, None)
    return [packing.unpack(heard.results[rank]) for rank in wanted]


def _fail(func: _Function, report: Report, text: str, cause: BaseException | None) -> NoReturn:
    if isinstance(cause, unittest.SkipTest):
        raise cause from None
    name = getattr(func, "__qualname__", repr(func))
    raise _RunFailed(report, f"The test function {name} failed.\n{text}") from cause
