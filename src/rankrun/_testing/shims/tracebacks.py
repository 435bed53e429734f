"""Edits tracebacks so that a failure on a rank reads like one in the test runner's own process.

unittest hides the frames of any module with a global named `__unittest`, which it does not document. Both
runners show the source line of a traceback's last entry, so one is made up: a real frame of a renamed
code object, with -1 for its instruction so that CPython takes the line as given.
"""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType, TracebackType
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"


def placed_in(error: BaseException, function: Callable[..., Any], line: int = 0) -> BaseException:
    """Gives the error a traceback that ends at this line of the function, or else at its first."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return error
    place = {"co_filename": code.co_filename, "co_name": code.co_name, "co_firstlineno": code.co_firstlineno}
    frame = FunctionType((lambda: sys._getframe()).__code__.replace(**place), {"sys": sys})()
    return error.with_traceback(TracebackType(None, frame, -1, line or code.co_firstlineno))


def drop_unittest_frames(error: BaseException) -> None:
    """Leaves out the frames of unittest's assert methods, as its own runner does."""
    entry = error.__traceback__
    while entry and (following := entry.tb_next):
        if "__unittest" in following.tb_frame.f_globals:
            entry.tb_next = following.tb_next
        else:
            entry = following


def cut_after_own_frames(traceback: TracebackType) -> TracebackType:
    """Cuts off the helpers at its end that pytest and unittest hide, such as `pytest.fail`."""
    last = entry = traceback
    while entry.tb_next:
        entry = entry.tb_next
        frame = entry.tb_frame
        if not (frame.f_locals.get("__tracebackhide__") or frame.f_globals.get("__unittest")):
            last = entry
    last.tb_next = None
    return traceback
