"""Runs the steps of Python's exit one at a time, and steers what the rest of that exit frees.

Python has no public way to do part of its exit. A rank needs one, since it reports to the driver and waits
for its peers after the program's exit work, but before torch is taken apart. This calls
`threading._shutdown`, `atexit._run_exitfuncs` and two functions of the C API, replaces
`threading.excepthook`, and relies on `sys` being the last module that is cleared.
"""

import atexit
import ctypes
import sys
from collections.abc import Callable

APPLIES_TO = "CPython 3.10 to 3.13"


def join_threads() -> None:
    """Ends the pools of concurrent.futures, and waits for every thread that is no daemon."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def run_exit_handlers() -> None:
    """Runs the atexit handlers and forgets them, so that Python's own exit does not run them again."""
    atexit._run_exitfuncs()


def silence_daemon_threads() -> None:
    """Hides their errors. Python would have halted them by now, but here they may trip over a closed file."""
    if threading := sys.modules.get("threading"):
        threading.excepthook = lambda _: None  # type: ignore[attr-defined]


def call_finalizer(item: object) -> None:
    """Calls an object's __del__, and marks it so that Python does not call it again."""
    ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))


def never_free(item: object) -> None:
    """Leaks a reference, so that not even Python's exit frees the object."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def call_last(*steps: Callable[[], object]) -> None:
    """Has the steps called when Python's exit has cleared every module but sys. They can use no global."""

    class LastSteps:
        def __del__(self) -> None:
            for step in steps:
                step()

    vars(sys)["_rankrun_last"] = LastSteps()
