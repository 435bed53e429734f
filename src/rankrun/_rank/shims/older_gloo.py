"""Gives gloo, in a torch before 2.13, what later ones have: names on its threads, and a recorder that is on.

Without the names no deadlock is proven, Ctrl-C frees no rank and an exit awaits no collective. Without the
flight recorder no collectives are compared. So this notices when ProcessGroupGloo's constructor is looked up,
and wraps `ProcessGroup._register_backend`, which torch calls next. The native threads that have started in
between are the group's: first its pollers, and then its workers.

Before 2.8 `destroy_process_group()` can also deadlock: it joins those workers with the GIL, which one may be
waiting for. The backend's own Python object releases the GIL, so that is made to outlive the group.
"""

import _thread
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from rankrun._base import proc
from rankrun._rank.shims import c10d

APPLIES_TO = "torch 2.6 to 2.12"

_SIZE, _FORMER_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_ENTRIES = "2000"  # the default from torch 2.11 on

_naming = _thread.allocate_lock()
_earlier: set[int] | None = None  # while a group is being made, the threads that were there before it
recorder_is_unmade = False  # a look at it would make it, with no room


def modernize() -> None:
    """Does nothing under a newer torch. torch.distributed must be loaded."""
    global recorder_is_unmade
    native: Any = sys.modules.get("torch._C._distributed_c10d")
    if not hasattr(native, "ProcessGroupGloo") or c10d.torch_version() >= (2, 13):
        return
    recorder_is_unmade = hasattr(native, "_dump_fr_trace_json")
    register = native.ProcessGroup._register_backend

    def _register_backend(group: object, *args: Any, **options: Any) -> None:
        backend = args[2] if args[2:] else options.get("backend")
        _end_of_making(backend.options._threads if isinstance(backend, native.ProcessGroupGloo) else None)
        register(group, *args, **options)
        if c10d.torch_version() < (2, 8):
            weakref.finalize(group, [backend].clear).atexit = False

    native.ProcessGroup._register_backend = _register_backend
    native.ProcessGroupGloo.__init__ = _Constructor(native)


def name_pollers() -> None:
    """Names the threads of a group that is waiting for its members. It has no workers yet."""
    with _naming:
        _name_new_threads(workers=0)


class _Constructor:
    """A wrapper would be the innermost frame of a rank that waits there, or fails."""

    def __init__(self, native: Any) -> None:
        self._native, self._real = native, vars(native.ProcessGroupGloo)["__init__"]

    def __get__(self, backend: object, kind: type) -> Any:
        global _earlier, recorder_is_unmade
        if backend is not None:
            _earlier = set(proc.threads("self"))
            if recorder_is_unmade:
                _make_recorder(self._native)
                recorder_is_unmade = False
        return self._real.__get__(backend, kind)


def _make_recorder(native: Any) -> None:
    """It reads its size once. NCCL has another, which keeps torch's default since it is untested here."""
    if _SIZE not in os.environ and _FORMER_SIZE not in os.environ:
        os.putenv(_SIZE, _ENTRIES)
        native._dump_fr_trace_json(False, False)
        os.unsetenv(_SIZE)


def _end_of_making(workers: int | None) -> None:
    global _earlier
    with _naming:
        if workers is not None:
            _name_new_threads(workers)
        _earlier = None


def _name_new_threads(workers: int) -> None:
    import threading  # torch has loaded it

    if _earlier is None:
        return
    known = _earlier | {one.native_id for one in threading.enumerate()}
    new = [one for one in proc.threads("self") if one not in known]  # in the order of their starts
    for place, thread in enumerate(new):
        name = c10d.GLOO_POLLER if place < len(new) - workers else c10d.GLOO_WORKER
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", "wb", buffering=0) as file:
            file.write(name.encode())
