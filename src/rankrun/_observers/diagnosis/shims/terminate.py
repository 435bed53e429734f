"""Lets a rank speak once more before an uncaught C++ exception aborts it.

gloo aborts the rank that receives more bytes than it expects, and only that rank knows what it did expect.
This puts a Python function before the handler of std::terminate. Any other abort is left alone.
"""

import _thread
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

from rankrun._rank.shims.python_exit import never_free

APPLIES_TO = "torch 2.6 to 2.13"

_SET_TERMINATE = "_ZSt13set_terminatePFvvE"  # std::set_terminate


class LastWord:
    """Calls `speak` on the thread that aborts, which must get the GIL for that. torch must be loaded."""

    def __init__(self, speak: Callable[[], object]) -> None:
        self._speak, self._pid = speak, os.getpid()
        self._speaking = _thread.RLock()
        self._set: Any = ctypes.PyDLL(sys.modules["torch._C"].__file__)[_SET_TERMINATE]
        self._set.argtypes, self._set.restype = [ctypes.c_void_p], ctypes.c_void_p
        self._handler = ctypes.CFUNCTYPE(None)(self._terminate)
        never_free(self._handler)  # a library that has put its own before it may call it at any time
        self._previous: int = self._set(self._handler)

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
