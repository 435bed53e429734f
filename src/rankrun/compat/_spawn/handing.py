"""Hands a call to a process as multiprocessing does to one that it spawns, with the descriptors in it.

Each process gets a pickle of its own, since torch counts the users of shared memory as it pickles.
"""

import multiprocessing
import os
import sys
from multiprocessing import connection, reduction
from typing import TYPE_CHECKING, Any

from rankrun._base import kernel
from rankrun._rank import top_level
from rankrun._rank.function import load_call
from rankrun._rank.link import AgentLink
from rankrun.compat._spawn.shims import spawning

if TYPE_CHECKING:
    from rankrun._launcher.packing import Call, PickledCall
    from rankrun._model.options import Options


def listen() -> connection.Listener:
    address = f"\0rankrun-{os.urandom(16).hex()}" if kernel.LINUX else None
    return connection.Listener(address, "AF_UNIX", 1024, multiprocessing.current_process().authkey)


def dial(address: str) -> Any:
    return connection.Client(address, "AF_UNIX", multiprocessing.current_process().authkey)


class SpawnedCall:
    """The caller's side. It raises at once for what cannot be pickled, so that nothing starts."""

    def __init__(self, call: "Call", options: "Options") -> None:
        from rankrun._launcher.call_pickler import PicklingRules
        from rankrun._launcher.script import guarded_script

        script = guarded_script(whole=True)
        # What the top level defines goes by name, and keeps the values that it has there.
        names = script.shared_names() if script else frozenset()
        self._call, self._rules = call, PicklingRules(options, script, names, spawning.reducers())
        self._ready = [self._pickle()]
        if self._ready[0][0].lacks_values:  # a lambda, say, which torch would refuse and Launcher takes
            from rankrun._launcher.packing import pickle_what_can_travel

            with spawning.as_for_a_child() as fds:
                self._ready = [(pickle_what_can_travel(call, self._rules._replace(left=frozenset())), fds)]
            self._rules = self._ready[0][0].rules
        self.header, self.modules = top_level.header(script), self._ready[0][0].modules

    def send(self, line: Any, lineage: spawning.Lineage) -> None:
        pickled, fds = self._ready.pop() if self._ready else self._pickle()
        line.send((lineage, sys.argv, len(fds)))
        for fd in fds:
            reduction.send_handle(line, fd, 0)
        line.send_bytes(self.header + pickled.data)

    def _pickle(self) -> "tuple[PickledCall, list[int]]":
        from rankrun._launcher.packing import pickle_call

        with spawning.as_for_a_child() as fds:
            return pickle_call(self._call, self._rules), fds


def receive(line: Any) -> tuple[spawning.Lineage, bytes]:
    """Takes what `send` has sent, and makes this rank the caller's child."""
    lineage, sys.argv[:], count = line.recv()
    spawning.received[:] = (reduction.recv_handle(line) for _ in range(count))
    spawning.become(lineage)
    if link := AgentLink.current:
        tracker = os.fstat(spawning.received[0])
        link.streams.add((tracker.st_dev, tracker.st_ino))  # nothing written to it waits in a buffer
    return lineage, line.recv_bytes()


def load(lineage: spawning.Lineage, payload: bytes) -> "Call":
    top_level.run(payload)  # first, since it may choose a start method
    multiprocessing.set_start_method(lineage.method, force=True)
    return load_call(payload)
