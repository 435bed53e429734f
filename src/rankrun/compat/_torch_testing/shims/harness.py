"""Reaches into torch's MultiProcessTestCase, all of which is private, for the subclass in compat.

That replaces `_spawn_processes` and extends `_join_processes`. This relies on the arguments that
`_start_processes` gives to `_run`, on `run_test` leaving by `sys.exit` while it handles the test's exception,
on the words with which it logs that, and on its closing the caller's pipe before it destroys the groups.
"""

import linecache
import logging
import multiprocessing
import sys
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch.testing._internal import common_distributed, common_utils

APPLIES_TO = "torch 2.8 to 2.16"

TorchsCase: Any = common_distributed.MultiProcessTestCase
ERROR_CODE: int = TorchsCase.TEST_ERROR_EXIT_CODE

# `torch.manual_seed` formats its own stack, for which every rank would read these large files.
for _name in (common_distributed.__name__, common_utils.__name__, "torch._dynamo.eval_frame", "torch.cuda"):
    linecache.getlines(getattr(sys.modules.get(_name), "__file__", ""))


class CaseCall(NamedTuple):
    """What torch sends to each process of a test, but for its rank and its pipe."""

    owner: Any  # the class
    name: str
    file_name: str
    fake_pg: bool

    @classmethod
    def of(cls, case: Any) -> "CaseCall":
        return cls(type(case), case._current_test_name(), case.file_name, getattr(case, "fake_pg", False))

    def run(self, rank: int, pipe: Connection) -> None:
        # Every rank would log its traceback, which for all but the culprit tells only of a lost connection.
        common_distributed.logger.addFilter(_is_no_traceback)
        self.target()(rank, self.name, self.file_name, pipe, fake_pg=self.fake_pg)

    def target(self) -> Any:
        """Newer versions of torch run the test under a setting of dynamo's."""
        wrapper = getattr(common_distributed, "_run_with_nested_graph_breaks", None)
        return partial(wrapper, self.owner._run) if wrapper else self.owner._run


def starts_its_own(case: Any) -> bool:
    """Tells whether the class has its own way to start the processes, which must then be kept."""
    return type(case)._start_processes is not TorchsCase._start_processes


def fork_processes(case: Any) -> None:
    case._start_processes(multiprocessing.get_context("fork").Process)


def time_limit(case: Any) -> float:
    return float(common_distributed.get_timeout(case.id()))


def skip_reason(code: int) -> str:
    """Returns what an exit code stands for, if it is one of those that skip a test."""
    return next((it.message for it in common_distributed.TEST_SKIPS.values() if it.exit_code == code), "")


def without_its_frames(error: BaseException) -> BaseException:
    """Has the traceback begin at the test, below the harness and its decorators."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith("torch.testing."):
        entry = entry.tb_next
    return error.with_traceback(entry or error.__traceback__)


def _is_no_traceback(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Caught exception:")
