"""Hides from a program the traces that rankrun's way of starting it leaves in Python.

A rank has a thread that the program did not start, and a forked one inherits what the template's Python
noted at its own start. So this replaces `sys.__stdin__`, sets multiprocessing's ORIGINAL_DIR, and filters
out one warning by its text.
"""

import os
import sys
from typing import Any

from rankrun._base import proc

APPLIES_TO = "CPython 3.10 to 3.15"

_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"


def reopen_stdin() -> None:
    """Makes a new object for descriptor 0, since the old one remembers whether its input could seek."""
    old = sys.__stdin__
    assert old is not None
    new = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)  # noqa: SIM115
    new.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
    if sys.stdin is old:
        sys.stdin = new
    sys.__stdin__ = new  # type: ignore[misc]


def renew_original_dir() -> None:
    """Tells multiprocessing the working folder, which it noted when a kept template loaded it elsewhere."""
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = os.getcwd()


def excuse_one_thread() -> None:
    """Silences Python 3.12's warning of a fork beside other threads, if rankrun's is the only other one.

    Call it before each fork, since the program may have started a thread of its own since the last.
    """
    if sys.version_info >= (3, 12):
        import warnings

        filters: Any = warnings.filters
        filters[:] = [entry for entry in filters if getattr(entry[1], "pattern", "") != _FORK_WARNING]
        if proc.stat_fields("self")[20:21] == [b"2"]:  # the number of threads
            warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
