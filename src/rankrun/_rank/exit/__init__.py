"""Ends a rank as Python would, or more quickly where nothing can be lost by that.

Python's own exit does not suit a rank with torch. It takes a few hundred milliseconds, it can abort or
deadlock on gloo's threads, and it closes connections that peers still need. So the rank takes the first
steps itself, and only then decides on the rest.

state        what the rank does                             then
joining      waits for the threads that are no daemons      leaving
leaving      runs the atexit handlers, and asks `quick`     saving; finalizing for a script without torch,
             whether anything could be lost                 after its __del__ methods if it is to be quick
saving       calls __del__ methods, awaits its GPUs,        staying if its status is 0, and else finalizing
             flushes, and sends Done
staying      stays for peers that still need it             finalizing
finalizing   goes through Python's exit, made safe by       gone
             `groups`, and cut short by `quick` if it may

`finalizers` finds and orders the __del__ methods. `unwinding` tells the driver, when a peer has failed,
whether this rank has clean-up to do before it is stopped. `lingering` tells it that threads or children hold
up the first two states.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from rankrun._base import kernel
from rankrun._rank.exit import finalizers, groups, lingering, quick
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import python_exit
from rankrun._wire.rank_messages import Done

_MOMENT = 0.02  # seconds; about as long as the destructor of a gloo group sleeps


def leave(link: AgentLink, code: int, returned: bool, report: Callable[[BaseException], int]) -> NoReturn:
    """Ends the process with this status. `returned` if the program came to its end and did not raise.

    `report` tells the driver of an error in the exit work, and gives the status for it.
    """
    _carefully(partial(lingering.announce, link))
    _carefully(python_exit.join_threads)
    link.leaving = True  # not before: a program may do all its work in threads
    _carefully(python_exit.run_exit_handlers)
    _carefully(groups.let_workers_settle)
    is_quick = quick.loses_nothing(link)
    if not is_quick:
        link.unfreed.clear()
    has_peers = "torch" in sys.modules or link.program.kind == "entry"
    if has_peers or is_quick:
        everything = finalizers.hold_threads_modules() or is_quick
        _carefully(lambda: finalizers.finalize_objects(link, everything=everything))
    if has_peers:
        try:
            if code == 0 and link.in_rank:
                groups.finish_gpu_work()
        except BaseException as error:
            code = report(error)
        flush_streams()
        link.send(Done(link.rank, code, returned))
        if code == 0:
            _linger(link)
        groups.allow_finalization(
            quick.doomed if is_quick else None, keep_groups=not link.in_rank, failed=code != 0
        )
    link.drop_handlers()
    if is_quick:
        python_exit.call_before_modules_go(partial(_end_quickly, code))
        raise SystemExit(code)
    _finalize(code)


def flush_streams() -> None:
    """Flushes Python's standard streams and C's, any of which the program may have closed or replaced."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:  # noqa: SIM105
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError):
            pass
    kernel.libc.fflush(None)


def _linger(link: AgentLink) -> None:
    """Stays for peers that are still connecting, or that have yet to come to a collective under way."""
    with suppress(BaseException):  # from a signal's handler
        if link.unfreed and not link.hold(_MOMENT):
            link.unfreed.clear()  # a peer that still runs may wait for the connections to close
        released = link.hold(link.linger)
        while not released and groups.has_operations_under_way():  # as a group's destructor waits
            released = link.hold(0.02)


def _end_quickly(code: int) -> None:
    """Takes the place of the rest of Python's exit. If it raises, Python goes on with that."""
    quick.free_modules()
    flush_streams()
    quick.exit_natively(code)


def _finalize(code: int) -> NoReturn:
    if code and "mpi4py.MPI" in sys.modules:
        # Python's very last step would be MPI_Finalize, which waits for peers that wait for this rank.
        python_exit.call_last(gc.collect, partial(kernel.libc.exit, code))
    gc.unfreeze()  # a cycle among the template's objects may hold the program's
    raise SystemExit(code)


def _carefully(step: Callable[[], object]) -> None:
    """Runs a step. As in Python's own exit, an error in it is printed, and the later steps still run."""
    try:
        step()
    except KeyboardInterrupt:
        pass
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
