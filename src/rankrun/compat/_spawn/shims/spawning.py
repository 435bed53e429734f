"""Lets a rank pass for a process that multiprocessing has spawned, in the caller and in itself.

Queues, locks and shared memory only let themselves be pickled while a process is being spawned, and then
ask its Popen to pass their descriptors on. multiprocessing has no public way to bring another Popen. So this
calls `set_spawning_popen`, reads ForkingPickler's reducers, sets a process's `_Popen`, and gives a rank the
caller's resource tracker and temporary folder, and a parent.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import context, process, reduction, resource_tracker, util
from typing import Any, NamedTuple

APPLIES_TO = "CPython 3.10 to 3.15"

received: list[int] = []  # in a rank, the descriptors that its pickle refers to


class Lineage(NamedTuple):
    """What a spawned process knows of itself and its parent."""

    name: str
    identity: tuple[int, ...]
    daemon: bool
    method: str
    parent_name: str
    parent_pid: int
    folder: str  # for sockets; the parent removes it


class _Passed(NamedTuple):
    place: int

    def detach(self) -> int:
        return received[self.place]


class _Spawning:
    DupFd = _Passed

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1


@contextlib.contextmanager
def as_for_a_child() -> Iterator[list[int]]:
    """Gives the descriptors that what is pickled meanwhile needs. The first is the resource tracker's."""
    spawning: Any = _Spawning()
    spawning.duplicate_for_child(resource_tracker.getfd() or 0)
    context.set_spawning_popen(spawning)
    try:
        yield spawning.fds
    finally:
        context.set_spawning_popen(None)


def reducers() -> Mapping[type, Callable[[Any], Any]]:
    known: Mapping[type, Callable[[Any], Any]] = vars(reduction.ForkingPickler)["_extra_reducers"]
    return known


def lineage_of(child: Any, method: str) -> Lineage:
    parent = multiprocessing.current_process().name, os.getpid()
    return Lineage(child.name, child._identity, child.daemon, method, *parent, util.get_temp_dir())


def adopt(child: Any, popen: object) -> None:
    """Starts a process object, on a process that runs already."""
    child._Popen = lambda _: popen
    child.start()


def at_exit(before_joining: Callable[[], object], after_joining: Callable[[], object]) -> None:
    """Has these called around the step of this process's exit in which it waits for its children."""
    util.Finalize(None, before_joining, exitpriority=100)
    util.Finalize(None, after_joining, exitpriority=-50)


def become(lineage: Lineage) -> None:
    """Call it in the rank, once the descriptors are `received`."""
    own: Any = multiprocessing.current_process()
    own.name, own.daemon, own._identity = lineage.name, lineage.daemon, lineage.identity
    own._config["tempdir"] = lineage.folder
    vars(resource_tracker)["_resource_tracker"]._fd = received[0]
    never_ready, _ = os.pipe()  # a rank does not outlive its caller
    parent = vars(process)["_ParentProcess"](lineage.parent_name, lineage.parent_pid, never_ready)
    vars(process)["_parent_process"] = parent
