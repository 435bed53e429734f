"""Ends a rank as Python would, or more quickly where nothing can be lost by that."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rankrun import _kernel
from rankrun._rank import finalizers, parting, quick_exit, store
from rankrun._rank.link import Link
from rankrun._wire.messages import Done


def leave(link: Link, code: int, returned: bool, report: Callable[[BaseException], int]) -> NoReturn:
    """`report` tells the driver of an error in the exit work, and gives the status for it."""
    _carefully(_join_threads)
    _carefully(atexit._run_exitfuncs)
    if "torch" in sys.modules or link.program.kind == "entry":
        quick = quick_exit.loses_nothing(link)
        everything = quick or finalizers.hold_threads_modules()
        _carefully(lambda: finalizers.finalize_objects(link, everything=everything))
        try:
            if code == 0 and link.in_rank:
                parting.finish_gpu_work()
        except BaseException as error:
            code = report(error)
        flush_streams()
        link.send(Done(link.rank, code, returned))
        outlasts = code == 0 and _linger(link)
        if quick:
            _exit_now(link, code, outlasts)
        if outlasts:
            finalizers.call_last(parting.hanging_up(parting.all_groups()))
            store.outlast_python(link)
        parting.allow_finalization(keep_groups=outlasts or not link.in_rank, failed=code != 0)
    link.drop_handlers()
    _finalize(code)


def cover_bare_exit(link: Link) -> None:
    """Make os._exit(0) wait too, in the rank that hosts the store."""
    bare = os._exit

    def _exit(status: int) -> NoReturn:
        if status == 0 and link.in_rank and not link.done:
            link.send(Done(link.rank, 0, False))
            _exit_now(link, 0, not link.hold(link.linger))
        bare(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # so that it can still be pickled
    os._exit = _exit


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):
            pass
    _kernel.libc.fflush(None)


def _linger(link: Link) -> bool:
    """Stay for peers that are still connecting. True if the others then still need this rank's store."""
    try:
        released = link.hold(link.linger)
        while not released and parting.has_operations_under_way():  # as a group's destructor waits
            released = link.hold(0.02)
    except BaseException:  # from a signal's handler
        return False
    return link.hosts_store and not released


def _exit_now(link: Link, code: int, outlasts: bool) -> NoReturn:
    try:
        if outlasts:
            parting.hanging_up(parting.all_groups())()
            store.outlast(link)
    finally:
        os._exit(code)


def _finalize(code: int) -> NoReturn:
    if code and "mpi4py.MPI" in sys.modules:
        # Python's very last step would be MPI_Finalize, which waits for peers that wait for this rank.
        finalizers.call_last(gc.collect, partial(_kernel.libc.exit, code))
    gc.unfreeze()  # a cycle among the template's objects may hold the program's
    raise SystemExit(code)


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
