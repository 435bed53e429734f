"""Measures the CPU time of all that a command starts.

The kernel credits a process's time to whoever reaps it. So a plain wait for the command misses its orphans,
and any process that is still alive, such as those that --keep-warm leaves.
"""

import contextlib
import ctypes
import os
import resource
import time
from typing import NamedTuple

import psutil

from benchmarks.harness import Failed, finished

_SET_CHILD_SUBREAPER = 36
_LONGEST_WAIT = 60
_REST = 0.5  # kept processes have done their work once they use no CPU for this many seconds


class Cost(NamedTuple):
    wall: float  # until the command itself exits
    cpu: float
    output: str


@contextlib.contextmanager
def adopting_orphans():
    """Makes this process the parent of its descendants' orphans. It must have no other children meanwhile."""
    prctl = ctypes.CDLL(None).prctl
    if prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise Failed("this process cannot adopt orphans, so their CPU time would be lost")
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def cost(argv, *, keeps=False, **options):
    """Runs a command, inside `adopting_orphans`, and waits until every descendant has ended.

    With `keeps`, some stay, and it waits until they rest. They count with what they used since the start.
    """
    before = _cpu_so_far()
    wall, output = finished(argv, **options)
    deadline, last = time.monotonic() + _LONGEST_WAIT, None
    while _reap():
        if (now := _cpu_so_far()) == last and keeps:
            break
        if time.monotonic() > deadline:
            raise Failed(f"these still run {_LONGEST_WAIT} s after their command: {_descendants()}")
        last = now
        time.sleep(_REST if keeps else 0.02)
    return Cost(wall, _cpu_so_far() - before, output)


def _reap():
    """Reaps the children that have ended, and tells whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _cpu_so_far():
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = reaped.ru_utime + reaped.ru_stime
    for process in _descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def _descendants():
    return psutil.Process().children(recursive=True)
