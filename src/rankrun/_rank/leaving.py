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
from rankrun._rank.finalizers import finalize_objects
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
        _carefully(lambda: finalize_objects(link))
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
