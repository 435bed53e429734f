"""Runs the steps of Python's exit one at a time, and steers what the rest of that exit frees.

Python has no public way to do part of its exit. A rank needs one, since it reports to the driver and waits
for its peers after the program's exit work, but before torch is taken apart. This calls
`threading._shutdown` and `_register_atexit`, `atexit._run_exitfuncs` and a few functions of the C API, and
replaces `threading.excepthook`. It relies on `sys.__interactivehook__` being dropped before any module is
cleared, and on `sys` being the last that is.
"""

import atexit
import ctypes
import gc
import sys
from collections.abc import Callable

APPLIES_TO = "CPython 3.10 to 3.15"

_NATIVE_CLEANUPS = 32  # as many as Py_AtExit takes
_Destructor = ctypes.PYFUNCTYPE(None, ctypes.py_object)
_destructor_of = ctypes.PYFUNCTYPE(_Destructor, ctypes.py_object)(
    ("PyCapsule_GetDestructor", ctypes.pythonapi)
)


def join_threads() -> None:
    """Ends the pools of concurrent.futures, and waits for every thread that is no daemon."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def before_threads_are_joined(step: Callable[[], object]) -> None:
    """Has Python's own exit begin with this step. The threading module must be loaded."""
    sys.modules["threading"]._register_atexit(step)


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


def never_finalize(item: object) -> None:
    """Leaks an object, and hides it from whoever asks the collector for objects with a __del__."""
    never_free(item)
    ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(item))


def freeze_all_but(items: list[object]) -> None:
    """Does what gc.freeze does, except to these objects. It adds no reference that would keep them alive."""
    tracked = [ctypes.py_object(item) for item in items if gc.is_tracked(item)]
    for item in tracked:
        ctypes.pythonapi.PyObject_GC_UnTrack(item)
    gc.freeze()
    for item in tracked:
        ctypes.pythonapi.PyObject_GC_Track(item)


def is_capsule_with_destructor(item: object) -> bool:
    kind = type(item)
    return kind.__name__ == "PyCapsule" and kind.__module__ == "builtins" and bool(_destructor_of(item))


def call_capsules_destructor(capsule: object) -> None:
    """Does what freeing the capsule would, once, although something still refers to it."""
    if destructor := _destructor_of(capsule):
        ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
        destructor(capsule)


def has_native_cleanup() -> bool:
    """Whether an extension has used Py_AtExit. To count the free places fills them, so ask only at exit."""
    harmless = ctypes.pythonapi.Py_IsInitialized
    return any(ctypes.pythonapi.Py_AtExit(harmless) for _ in range(_NATIVE_CLEANUPS))


def call_before_modules_go(step: Callable[[], object]) -> None:
    """Has the step called when Python's exit has halted the other threads, and has cleared no module yet."""
    never_free(sys.path_importer_cache)  # it would go first, with the names of all the libraries' files
    vars(sys)["__interactivehook__"] = _when_freed(step)


def call_last(*steps: Callable[[], object]) -> None:
    """Has the steps called when Python's exit has cleared every module but sys. They can use no global."""
    vars(sys)["_rankrun_last"] = _when_freed(*steps)


def _when_freed(*steps: Callable[[], object]) -> object:
    class Steps:
        def __del__(self) -> None:
            for step in steps:
                step()

    return Steps()
