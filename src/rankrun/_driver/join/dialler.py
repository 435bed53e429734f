"""Connects to the coordinating node, which may not have started yet."""

import socket
import threading
from collections.abc import Callable, Sequence

from rankrun._environ import network
from rankrun._wire.loop import Loop

_TRY_TIME = 3.0
_LONGEST_PAUSE = 0.5


class Dialler:
    """A thread does it, since looking up a name can block for long."""

    def __init__(
        self, loop: Loop, hosts: Sequence[str], port: int, connected: Callable[[socket.socket], object]
    ) -> None:
        self.problem = "no answer yet"
        self._loop, self._hosts, self._port, self._connected = loop, hosts, port, connected
        self._cancelled = threading.Event()
        self._pause = 0.0

    def dial(self) -> None:
        threading.Thread(target=self._run, name="rankrun dialler", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _run(self) -> None:
        while not self._cancelled.wait(self._pause):
            self._pause = min(self._pause * 1.3 + 0.005, _LONGEST_PAUSE)
            addresses = [address for host in self._hosts for address in network.resolve(host)]
            self.problem = "nothing answers there" if addresses else "that name is unknown here"
            for sock in network.connections(addresses, self._port, _TRY_TIME):
                # Dialling a free port of this machine again and again can connect a socket to itself.
                if _is_own_peer(sock):
                    sock.close()
                    continue
                self._loop.post(lambda sock=sock: self._deliver(sock))  # type: ignore[misc]
                return

    def _deliver(self, sock: socket.socket) -> None:
        with sock:
            if not self._cancelled.is_set():
                self.problem = "what answers there is not this job's rankrun"
                self._connected(sock)


def _is_own_peer(sock: socket.socket) -> bool:
    try:
        return bool(sock.getsockname() == sock.getpeername())
    except OSError:
        return True
