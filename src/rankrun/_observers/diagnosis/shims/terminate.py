"""Lets a rank speak once more before an uncaught C++ exception aborts it.

gloo aborts the rank that receives more bytes than it expects, and only that rank knows what it did expect.
This puts a Python function before the handler of std::terminate. Any other abort is left alone.

That function needs the GIL, which another thread may keep for ever. The agent then finds the aborting thread
by the function's address on its stack, and has it go on without.
"""

import _thread
import ctypes
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankrun._base import kernel, proc
from rankrun._rank.shims.python_exit import never_free

APPLIES_TO = "torch 2.6 to 2.16"

_SET_TERMINATE = "_ZSt13set_terminatePFvvE"  # std::set_terminate
_GO_ON = kernel.DUMP_SIGNAL + 1
_DEEPEST = 4 << 10  # bytes of stack, from the wait for the GIL to the function's caller


class LastWord:
    """Calls `speak` on the thread that aborts, which must get the GIL for that. torch must be loaded."""

    def __init__(self, speak: Callable[[], object]) -> None:
        self._speak, self._pid = speak, os.getpid()
        self._speaking = _thread.RLock()
        self._set: Any = ctypes.PyDLL(sys.modules["torch._C"].__file__)[_SET_TERMINATE]
        self._set.argtypes, self._set.restype = [ctypes.c_void_p], ctypes.c_void_p
        function = self._terminate
        self._handler = ctypes.CFUNCTYPE(None)(function)
        thunks: Any = self._handler._objects
        # From 3.13 on, ctypes waits for the GIL before it takes the function out of its thunk.
        self.mark = id(thunks["0"] if sys.version_info >= (3, 13) else function)
        never_free(self._handler)  # a library that has put its own before it may call it at any time
        self._previous: int = self._set(self._handler)
        kernel.libc.signal(_GO_ON, ctypes.c_void_p(self._previous))

    def withdraw(self) -> None:
        """Puts torch's handler back. If a thread is aborting, it never returns, so that the abort counts."""
        if os.getpid() == self._pid:
            self._speaking.acquire()
            self._speaking.release()
        replaced = self._set(self._previous)
        if replaced != ctypes.cast(self._handler, ctypes.c_void_p).value:
            self._set(replaced)

    def _terminate(self) -> None:
        try:
            if os.getpid() == self._pid:
                self._speaking.acquire()
                self._speak()
        finally:
            ctypes.PYFUNCTYPE(None)(self._previous)()  # with the GIL, so that the program gets no further


def let_abort(pid: int, mark: int) -> None:
    """For a rank's agent: has a thread that waits for the GIL in order to speak abort without that."""
    for thread in proc.threads(pid):
        call = proc.read(f"{pid}/task/{thread}/syscall").split()
        if thread != pid and len(call) > 2:  # a thread that runs shows no stack, but that one mostly sleeps
            with suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                if struct.pack("P", mark) in os.pread(memory.fileno(), _DEEPEST, int(call[-2], 16)):
                    os.kill(thread, _GO_ON)  # the kernel prefers the thread that is named
