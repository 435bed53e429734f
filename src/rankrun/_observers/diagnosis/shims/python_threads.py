"""Reads what Python's threads are doing, from another thread and without running code in them.

It calls `Py_AddPendingCall`, reads `threading._active` and bytecode, and knows the names of the functions
in which one thread waits for another.
"""

import ctypes
import os
import sys
from types import FrameType

from rankrun._base import kernel
from rankrun._rank.shims.python_exit import never_free

APPLIES_TO = "CPython 3.10 to 3.15"

_JOINS = ("join", "result", "_shutdown")  # of a thread or a queue, of a future, and at Python's exit

# Asking the interpreter to call sigemptyset on this shows when the main thread next runs Python code,
# without running any there. It is never freed, since the call may come at any time.
_unvisited = ctypes.create_string_buffer(128)
never_free(_unvisited)


def main_has_advanced() -> bool:
    """Whether the main thread has run Python code since the last call."""
    if _unvisited.raw[0]:
        return False
    _unvisited[0] = b"\1"
    if ctypes.pythonapi.Py_AddPendingCall(kernel.libc.sigemptyset, _unvisited) != 0:
        _unvisited[0] = b"\0"
    return True


def native_ids(main: int) -> dict[int, tuple[int, str]]:
    """Returns the kernel's id and the name of each Python thread that has them, by Python's id."""
    # threading.enumerate() takes a lock, which a thread that is stuck may hold.
    known = getattr(sys.modules.get("threading"), "_active", {})
    named = {ident: (thread.native_id, thread.name) for ident, thread in list(known.items())}
    return {**named, main: (os.getpid(), "MainThread")}


def is_joining(frame: FrameType) -> bool:
    """Whether a frame of the threading module waits for the work of other threads."""
    return any(one and one.f_code.co_name in _JOINS for one in (frame, frame.f_back))


def method_called(frame: FrameType) -> object:
    """Names the method that a frame is calling without arguments. It reads bytecode, not source."""
    import dis  # torch has loaded it

    loaded = None
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if instruction.opname.startswith("LOAD_"):
            loaded = instruction.argval if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") else None
    return loaded
