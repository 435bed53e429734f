"""Keeps torch from aborting a rank that is ending, and tells which GPUs the rank has used.

While it finalizes, Python ends any other thread that asks for the GIL. In torch's C++ frames that calls
std::terminate, so a rank that did all its work dies of SIGABRT. This replaces the handler of std::terminate
in the C++ library that `torch._C` links to, and calls `torch._C._cuda_hasPrimaryContext`.
"""

import ctypes
import signal
import sys

from rankrun._base import kernel

APPLIES_TO = "torch 2.6 to 2.16"

_NATIVE = "torch._C"
_SET_TERMINATE = "_ZSt13set_terminatePFvvE"  # std::set_terminate
_WAKE_EVERY = 10  # seconds


def is_loaded() -> bool:
    """Whether torch's native code is in this process, which it may be even if `import torch` failed."""
    return _NATIVE in sys.modules


def has_used_gpu(device: int) -> bool:
    """Whether this process has a CUDA context there. Any public question would make one, and take memory."""
    return bool(sys.modules[_NATIVE]._cuda_hasPrimaryContext(device))


def let_aborting_threads_sleep() -> None:
    """Makes std::terminate sleep until a signal comes, after which the process aborts after all.

    A timer sends that signal to the main thread, so a destructor that throws there still ends the rank as
    a crash.
    """
    libc = kernel.libc
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # or Python would restore the default as it finalizes
    libc.signal(signal.SIGALRM, libc.getpid)  # any harmless handler ends a pause
    signal.setitimer(signal.ITIMER_REAL, _WAKE_EVERY, _WAKE_EVERY)
    ctypes.CDLL(sys.modules[_NATIVE].__file__)[_SET_TERMINATE](libc.pause)
