"""Has Python run a pending signal handler as soon as a native call fails.

Left to itself it does that at the next call of a function, which is then the first in the program's
`finally`: the KeyboardInterrupt cuts that short, and an `except KeyboardInterrupt` never sees it. A trace
function is called with the error itself, and what it raises takes the error's place. `PyErr_CheckSignals`
serves as one, since it ignores its arguments. Before 3.12 only a private function reaches other threads.
"""

import ctypes
import functools
import sys

APPLIES_TO = "CPython 3.10 to 3.15"


def check_at_every_error(*, on: bool = True) -> None:
    """Any thread may call it. It slows Python and replaces a debugger's tracing, so it is for a job's end."""
    api = ctypes.PyDLL(None)  # one of its own, so that no type that is set here changes the program's
    function = api.PyErr_CheckSignals if on else None
    if sys.version_info >= (3, 12):
        api.PyEval_SetTraceAllThreads.restype = None
        api.PyEval_SetTraceAllThreads(function, None)
    else:
        api._PyEval_SetTrace(_main_thread_state(), function, None)


@functools.cache
def _main_thread_state() -> object:
    api = ctypes.PyDLL(None)
    for function in (api.PyInterpreterState_Main, api.PyInterpreterState_ThreadHead, api.PyThreadState_Next):
        function.restype = ctypes.POINTER(ctypes.c_char)
    state = api.PyInterpreterState_ThreadHead(api.PyInterpreterState_Main())
    while older := api.PyThreadState_Next(state):  # the main thread is the oldest
        state = older
    return state
