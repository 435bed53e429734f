"""Finds and ends this process's descendants, by parent links alone."""

import os
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from rankrun import _proc

KILL_PATIENCE = 10.0  # a process stuck in a driver outlives SIGKILL


class Process(NamedTuple):
    pid: int
    group: int
    ignores: int  # a bit for each signal, from 1


def descendants(spare: Collection[int] = (), root: int | None = None) -> list[Process]:
    """Parents before children, leaving out the spared processes and all below them."""
    children = _children_reader()
    found: list[Process] = []
    parents = [root or os.getpid()]
    for parent in parents:
        for pid in children(parent):
            if pid not in spare and (fields := _proc.stat_fields(pid)):
                found.append(Process(pid, int(fields[5]), int(fields[33])))
                parents.append(pid)
    return found


def handles(pid: int, number: int) -> bool:
    fields = _proc.stat_fields(pid)
    return bool(fields and int(fields[34]) >> (number - 1) & 1)


def send(pid: int, *signals: int) -> None:
    """A negative pid stands for a process group."""
    try:
        for number in signals:
            os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def kill_all() -> None:
    """Returns when this process has no child left, which for a subreaper means no descendant."""
    deadline = time.monotonic() + KILL_PATIENCE
    while _reap() and time.monotonic() < deadline and (left := descendants()):
        for process in left:
            send(process.pid, signal.SIGKILL)
        time.sleep(0.002)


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
    for pid in _proc.processes():
        if fields := _proc.stat_fields(pid):
            table.setdefault(int(fields[4]), []).append(pid)
    return lambda parent: table.pop(parent, [])


def _listed_children(parent: int) -> list[int]:
    """Much quicker than a scan on a busy machine, but not every kernel has these files."""
    listings = (_proc.read(f"{parent}/task/{thread}/children") for thread in _proc.threads(parent))
    return [int(pid) for listing in listings for pid in listing.split()]
