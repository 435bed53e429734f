"""Makes the pods of a detached job, and starts its agents from pod 0, where its driver is."""

import contextlib
import json
import os
import queue
import shlex
import socket
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rankrun._base.errors import StartError
from rankrun._model.options import Options
from rankrun._transport import table
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.kubernetes import entry
from rankrun._transport.kubernetes.pods import PodGroup, PodRequest
from rankrun._transport.stdio import Stdio
from rankrun._wire.loop import Loop

FETCH_WAIT = 12 * 3600.0  # a job may end early in its owner's night
_REMINDER_TIME = 5.0
_RESTART_TIME = 15.0  # for which a gate outlasts the ranks' grace, in case an agent is started again


class FirstPod(NamedTuple):
    name: str
    host: str  # for a job that is to run in it
    shell: list[str]


def from_first_pod(request: AgentRequest) -> Transport:
    def shell(request: AgentRequest, host: str) -> list[str]:
        return [sys.executable, "-ISB", entry.PROGRAM, "reach", host.rpartition("-")[2]]

    # This process is in the image already, so its interpreter is the right one.
    request = request._replace(options=request.options._replace(image=None, keep_warm=None))
    return Stdio(request, shell, name="pod's", failure=lambda host, status, said: said or None)


@contextlib.contextmanager
def pods_with_gates(kubectl: list[str], hosts: list[str], options: Options) -> Iterator[FirstPod]:
    """Holds them until a driver has been started. An exception deletes them. Raises StartError."""
    script = "exec " + shlex.join([*entry.interpreter(options.python), "-ISB", entry.PROGRAM, "gate"])
    loop, arrivals = Loop(), _Arrivals(hosts)
    group = PodGroup(loop, PodRequest(hosts, options, kubectl, script, FETCH_WAIT, detached=True), arrivals)
    loop.post(group.start)
    thread = threading.Thread(target=group.serve, args=[arrivals.crashed], daemon=True)
    thread.start()
    is_wanted = False
    try:
        arrivals.wait(group, options.start_timeout)
        gates = [(group.address(node), int(arrivals.line_from(node))) for node in range(len(hosts))]
        patience = options.grace_after_failure + _RESTART_TIME, table.FETCH_WAIT
        shared = json.dumps({"secret": os.urandom(32).hex(), "gates": gates, "patience": patience})
        for sock in arrivals.sockets.values():
            sock.sendall(shared.encode() + b"\n")
        for node in arrivals.sockets:
            arrivals.line_from(node)
        inside = ["env", f"XDG_STATE_HOME={entry.FOLDER}", "sh", "-c"]
        words = group.words_for(0)
        yield FirstPod(
            words[0], group.way_back(0), [*kubectl, "exec", "--stdin", "--quiet", *words, "--", *inside]
        )
        is_wanted = True
    finally:
        loop.post(partial(group.part, stay=is_wanted))
        thread.join()
        for sock in arrivals.sockets.values():
            sock.close()


class _Arrivals:
    """Hears from the pods' thread, for the one that waits."""

    def __init__(self, hosts: list[str]) -> None:
        self.sockets: dict[int, socket.socket] = {}
        self._hosts = hosts
        self._news: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def wait(self, group: PodGroup, limit: float | None) -> None:
        waited, pause = 0.0, _REMINDER_TIME
        while late := [node for node in range(len(self._hosts)) if node not in self.sockets]:
            pause = min(pause, limit - waited) if limit else pause
            try:
                if error := self._news.get(timeout=pause):
                    raise error
            except queue.Empty:
                waited, pause = waited + pause, 4 * pause
                why = f"{self._hosts[late[0]]} has not come after {waited:.0f} s: {group.awaiting(late[0])}"
                if limit and waited >= limit:
                    raise StartError(why) from None
                self.warn(why)

    def line_from(self, node: int) -> bytes:
        with self.sockets[node].makefile("rb") as stream:
            if line := stream.readline():
                return line
        while not (error := self._news.get()):
            pass
        raise error

    def ready(self, node: int, sock: socket.socket) -> None:
        self.sockets[node] = sock
        self._news.put(None)

    def ended(self, node: int, words: str) -> None:
        self.lost(node, words.strip())

    def lost(self, node: int, why: str) -> None:
        self._news.put(StartError(f"{self._hosts[node]} cannot start: {why}"))

    def warn(self, text: str) -> None:
        print(f"rankrun: {text}", file=sys.stderr)

    def crashed(self, error: BaseException) -> None:
        self._news.put(error)
