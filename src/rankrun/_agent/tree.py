"""Finds and ends this process's descendants, by parent links alone."""

import os
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from rankrun._base import proc

KILL_TIME = 10.0  # a process stuck in a driver outlives SIGKILL
# These remove a job's shared memory, which nothing else would, and then end by themselves. torch's begins
# 2 s after its last client has gone. They are not asked to end, and are killed only so long after the rest.
_CLEANERS = (b"torch_shm_manager\0", b"\0from multiprocessing.resource_tracker import main;")
CLEANER_TIME = 5.0


class Process(NamedTuple):
    pid: int
    group: int
    ignores: int  # a bit for each signal, from 1
    name: str

    @property
    def is_cleaner(self) -> bool:
        words = proc.read(f"{self.pid}/cmdline")
        return any(mark in words for mark in _CLEANERS)


def descendants(spare: Collection[int] = (), root: int | None = None) -> list[Process]:
    """Parents before children, leaving out the spared processes and all below them."""
    children = _children_reader()
    found: list[Process] = []
    parents = [root or os.getpid()]
    for parent in parents:
        for pid in children(parent):
            if pid not in spare and (fields := proc.stat_fields(pid)):
                found.append(Process(pid, int(fields[5]), int(fields[33]), os.fsdecode(fields[2])))
                parents.append(pid)
    return found


def is_stopped(pid: int) -> bool:
    return proc.stat_fields(pid)[3:4] in ([b"T"], [b"t"])


def handles(pid: int, number: int) -> bool:
    fields = proc.stat_fields(pid)
    return bool(fields and int(fields[34]) >> (number - 1) & 1)


def send(pid: int, *signals: int) -> None:
    """Signals a process that may be gone already. A negative pid stands for a process group."""
    try:
        for number in signals:
            os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def kill_all() -> None:
    """Returns when this process has no child left, which for a subreaper means no descendant."""
    began = time.monotonic()
    while _reap() and (overdue := time.monotonic() - began) < KILL_TIME and (left := descendants()):
        kill(left, overdue)
        time.sleep(0.002 + overdue / 50)


def kill(processes: list[Process], overdue: float) -> None:
    """Kills them, but cleaners only later. `overdue` is the time since the first of these calls."""
    for process in processes:
        if overdue > CLEANER_TIME or not process.is_cleaner:
            send(process.pid, signal.SIGKILL)


def _reap() -> bool:
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _children_reader() -> Callable[[int], list[int]]:
    if os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return _listed_children
    table: dict[int, list[int]] = {}
    for pid in proc.processes():
        if fields := proc.stat_fields(pid):
            table.setdefault(int(fields[4]), []).append(pid)
    return lambda parent: table.pop(parent, [])


def _listed_children(parent: int) -> list[int]:
    """Reads the kernel's own list, which is much quicker than a scan but not always built in."""
    listings = (proc.read(f"{parent}/task/{thread}/children") for thread in proc.threads(parent))
    return [int(pid) for listing in listings for pid in listing.split()]


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    return [pid, *(process.pid for process in descendants(root=pid))]
