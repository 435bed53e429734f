"""Reads what Python knows of another thread's code, and gives it source text that is in no file.

Python has no stable interface for these. It relies on the entries of `linecache.cache`, on the bytecode
for `try` and `with`, which changed in 3.11, and on `sys._current_exceptions`, which changed in 3.12.
"""

import linecache
import sys
from types import FrameType
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"


def handled_error(thread: int) -> BaseException | None:
    """Returns the exception that a thread is handling."""
    handled: Any = sys._current_exceptions().get(thread)
    error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled
    return error


def is_protected(frame: FrameType) -> bool:
    """Whether an exception in this frame would now run an `except`, a `finally` or the end of a `with`."""
    import dis  # only ranks with torch are asked, and torch has loaded it

    code: Any = dis.Bytecode(frame.f_code)
    if sys.version_info >= (3, 11):
        spans = [(entry.start, entry.end) for entry in code.exception_entries]
    else:
        spans = [(one.offset, one.argval) for one in code if one.opname.startswith("SETUP_") and one.argval]
    return any(start <= frame.f_lasti < end for start, end in spans)


def remember_source(file: str, lines: list[str]) -> None:
    """Gives tracebacks and inspect.getsource the text of a file that may not exist here."""
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)  # with no time, it never goes stale


def remembered_line(file: str, number: int) -> str:
    """Returns a line of source if it is in memory. It reads no file, and imports nothing."""
    entry = getattr(sys.modules.get("linecache"), "cache", {}).get(file, ())
    return "".join(entry[2][number - 1 : number]) if len(entry) > 2 else ""
