"""Runs in the processes of `spawn`.

Each gets a pickle of its own, since torch counts the users of shared memory as it pickles. That comes over a
socket straight from the caller, which can carry descriptors too.
"""

import contextlib
import multiprocessing
import os
import sys
from multiprocessing import connection, reduction
from typing import NamedTuple

from rankrun._base import kernel
from rankrun._rank import top_level
from rankrun._rank.function import load_call
from rankrun._rank.link import AgentLink
from rankrun._wire.codec import ASIDE, message
from rankrun.compat._spawn.shims import spawning


@message(ASIDE)
class AwaitsCall(NamedTuple):
    pid: int
    address: str


@message(ASIDE)
class AllHaveCalls(NamedTuple):
    """No rank begins sooner, so that a function's failure never lands inside the start."""


def serve(link: AgentLink) -> None:
    """Is the rank's entry."""
    lineage, payload = _take_call(link)
    link.hear()
    top_level.run(payload)  # first, since it may choose a start method
    multiprocessing.set_start_method(lineage.method, force=True)
    function, args, _ = load_call(payload)
    del payload
    with contextlib.suppress(KeyboardInterrupt):  # as under torch
        function(link.rank, *args)


def _take_call(link: AgentLink) -> tuple[spawning.Lineage, bytes]:
    address = f"\0rankrun-{os.urandom(16).hex()}" if kernel.LINUX else None
    with connection.Listener(address, "AF_UNIX", authkey=multiprocessing.current_process().authkey) as door:
        link.say(AwaitsCall(os.getpid(), os.fsdecode(door.address)))
        with door.accept() as caller:
            lineage, sys.argv[:], count = caller.recv()
            spawning.received[:] = (reduction.recv_handle(caller) for _ in range(count))
            payload = caller.recv_bytes()
    spawning.become(lineage)
    tracker = os.fstat(spawning.received[0])
    link.streams.add((tracker.st_dev, tracker.st_ino))  # nothing written to it waits in a buffer
    return lineage, payload
