"""Spares forked ranks the dismantling of torch's operator tables, which saves nothing.

It writes to most of the pages that a rank shares with the template, and takes longer than a short job.
"""

import ctypes
import os
import sys
import weakref

from rankrun import _kernel

# Tools that come in this way write their results from an exit handler that is older than torch's.
_INJECTORS = ("LD_PRELOAD", "CUDA_INJECTION64_PATH", "ROCP_TOOL_LIBRARIES", "HSA_TOOLS_LIB")


def skip_native() -> None:
    """Call right after importing torch. Exit handlers run newest first, so all later ones still run."""
    libc = _kernel.libc
    if hasattr(libc, "on_exit") and not any(map(os.environ.get, _INJECTORS)):
        libc.on_exit(libc._exit, None)  # which is handed the exit status
        libc["__cxa_atexit"](libc.fflush, None, None)
        _flush_cout_at_exit()


def skip_python() -> None:
    """torch.library takes each operator back at exit."""
    undo = getattr(sys.modules.get("torch.library"), "_del_library", None)
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        if info.func is undo:
            finalizer.atexit = False


def _flush_cout_at_exit() -> None:
    try:
        cpp = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)
        _kernel.libc["__cxa_atexit"](cpp["_ZNSo5flushEv"], cpp["_ZSt4cout"], None)
    except (OSError, AttributeError):
        pass  # another C++ library, whose streams write through the C one
