"""Ends a rank with all that Python does for a program, but safe from torch's threads.

Once finalization has begun, a gloo thread that asks for the GIL aborts the process, and a freed group
can deadlock with it. So a rank that has loaded torch does the exit work here, and never finalizes.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rankrun import _kernel
from rankrun._rank.link import Link
from rankrun._wire.messages import Done

_NATIVE_LIMIT = 10  # seconds for native destructors and exit handlers, which may hang


def leave(link: Link, code: int, returned: bool) -> NoReturn:
    is_entry = link.program.kind == "entry"
    if "torch" not in sys.modules and not is_entry:
        raise SystemExit(code)
    try:
        _carefully(_join_threads)
        _carefully(atexit._run_exitfuncs)
        _carefully(lambda: _finalize_objects(link))
        if code == 0:
            _carefully(_finalize_mpi)
        flush_streams()
        _kernel.libc.fflush(None)
        link.send(Done(link.rank, code, returned))
        if code == 0:
            link.hold(link.linger)
        if not is_entry:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_NATIVE_LIMIT)
            kept = _free_program()  # noqa: F841
            _kernel.libc.exit(code)
    finally:
        os._exit(code)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):
            pass


def _carefully(step: Callable[[], object]) -> None:
    try:
        step()
    except KeyboardInterrupt:
        pass
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)


def _join_threads() -> None:
    if threading := sys.modules.get("threading"):
        threading._shutdown()


def _finalize_mpi() -> None:
    """mpi4py does this at the very end of finalization, and mpirun fails a task that does not."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


def _finalize_objects(link: Link) -> None:
    """Run every __del__, which closes files. Nothing is freed, so each still finds its globals."""
    import ctypes

    if threading := sys.modules.get("threading"):
        # Python would halt daemon threads here. They may now trip over a closed file instead.
        threading.excepthook = lambda _: None  # type: ignore[attr-defined]
    objects = gc.get_objects()
    if id(link) not in map(id, objects):  # the program has frozen its own objects along with the template's
        gc.unfreeze()
        objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _has_finalizer(kind)}
    pending = {id(item): item for item in objects if type(item) in kinds}
    for item in (inner for outer in _near(link) for inner in _near(outer)):
        pending.pop(id(item), None)  # the rank has more to tell its agent
    streams = [sys.stdin, sys.stdout, sys.stderr, sys.__stdin__, sys.__stdout__, sys.__stderr__]
    in_use = _owners_first([item for item in streams if id(item) in pending], pending)
    for item in in_use:
        del pending[id(item)]
    last = [item for item in in_use if not _is_standard_file(item)]
    for item in _owners_first(list(pending.values()), pending):
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
    for item in last:
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))


def _has_finalizer(kind: type) -> bool:
    return any("__del__" in vars(base) for base in type.mro(kind) if base is not object)


def _is_standard_file(item: Any) -> bool:
    try:
        return item.fileno() in (0, 1, 2)
    except Exception:
        return False


def _owners_first(roots: list[Any], among: dict[int, Any]) -> list[Any]:
    """The roots and what they own, ordered so that an archive is closed before the file under it."""
    order, seen = [], set()
    stack = [(root, False) for root in roots]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            stack.append((item, True))
            stack += [(owned, False) for owned in _near(item) if id(owned) in among]
    return order[::-1]


def _near(item: Any) -> list[Any]:
    """What an object refers to, directly or through its attributes and their containers."""
    found = level = gc.get_referents(item)
    for _ in range(2):
        level = gc.get_referents(*(inner for inner in level if type(inner) in (dict, list, tuple)))
        found = found + level
    return found


def _free_program() -> list[Any]:
    """Free the program's globals, for native objects that save in their destructor.

    Returns the objects of torch.distributed, which must outlive that.
    """
    from rankrun._stacks import is_library, is_ours

    everything = gc.get_referents(*gc.get_objects())
    kinds = {kind for kind in set(map(type, everything)) if "_distributed" in str(kind.__module__)}
    kept = [item for item in everything if type(item) in kinds]
    del everything
    for name, module in reversed(list(sys.modules.items())):
        namespace = vars(module) if type(module) is type(sys) else {}
        file = namespace.get("__file__")
        if name == "__main__" or (isinstance(file, str) and not is_library(file) and not is_ours(file)):
            namespace.clear()
    gc.collect()
    return kept
