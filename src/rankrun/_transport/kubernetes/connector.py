"""Connects the driver to an agent in each pod.

The pods' side has a thread of its own, since it must go on talking while `close` waits for it.
"""

import contextlib
import resource
import socket
import threading
from collections.abc import Callable
from functools import partial

from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest
from rankrun._transport.kubernetes.pods import PodGroup, PodRequest
from rankrun._transport.launcher_process import last_lines
from rankrun._transport.opening import Opening
from rankrun._transport.remote_agents import IS_UP, RemoteAgents
from rankrun._transport.table import FETCH_WAIT
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Callback, Loop, raise_here

_SPARE_DESCRIPTORS = 512


class PodConnector:
    def __init__(self, request: AgentRequest) -> None:
        self._request = request
        self._agents = RemoteAgents(request, self.explain)
        self._openings: dict[int, Opening] = {}
        self._sockets: dict[int, socket.socket] = {}  # on their way from the other thread
        self._script = bootstrap.over_stdio(request.options, in_image=True)
        self._own_loop = Loop()
        wanted = PodRequest(request.hosts, request.options, request.launcher, self._script, FETCH_WAIT)
        self._pods = PodGroup(self._own_loop, wanted, self)
        self._thread = threading.Thread(None, self._pods.serve, "rankrun pods", [self._crashed], daemon=True)

    def start(self) -> None:
        # A line takes two descriptors more than a login does.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < (wanted := 4 * len(self._request.hosts) + _SPARE_DESCRIPTORS):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        self._own_loop.post(self._pods.start)
        self._thread.start()

    def awaiting(self, node: int) -> str:
        return IS_UP if node in self._agents.channels else self._pods.awaiting(node)

    def explain(self, node: int) -> None:
        """Does nothing, since a line never ends without its cause."""

    def shell(self, node: int) -> list[str]:
        return []  # nothing outlasts a pod

    def way_back(self, node: int) -> str:
        return self._pods.way_back(node)

    def flush(self, done: Callback) -> None:
        """Calls back when the pods' thread has given kubectl what the driver has sent."""
        if self._thread.is_alive():
            answer = partial(self._request.loop.post, done)
            self._own_loop.post(partial(self._own_loop.after_reading, answer))
        else:
            done()

    def close(self) -> None:
        while self._openings:
            self._openings.popitem()[1].close()
        self._agents.close()
        self._own_loop.post(self._pods.part)
        self._thread.join()
        while self._sockets:
            self._sockets.popitem()[1].close()

    # What the pods' thread calls.

    def ready(self, node: int, sock: socket.socket) -> None:
        self._sockets[node] = sock
        self._pass_on(partial(self._open, node))

    def ended(self, node: int, words: str) -> None:
        if end := bootstrap.ended_in(words):
            self.lost(node, bootstrap.diagnosis(end, self._request.options))
        else:
            self.lost(node, f"rankrun's agent there ended.\n{last_lines(words, 4)}")

    def lost(self, node: int, why: str) -> None:
        self._pass_on(partial(self._lose, node, why))

    def warn(self, text: str) -> None:
        self._pass_on(partial(self._request.listener.warn, text))

    def _crashed(self, error: BaseException) -> None:
        self._pass_on(partial(raise_here, error))

    def _pass_on(self, callback: Callable[[], object]) -> None:
        self._request.loop.post(lambda: self._agents.closed or callback())

    def _open(self, node: int) -> None:
        fd = self._sockets.pop(node).detach()
        self._openings[node] = Opening(self._request.loop, fd, partial(self._opened, node))

    def _opened(self, node: int, channel: Channel | None) -> None:
        del self._openings[node]
        if channel:
            self._agents.arrive(node, channel)

    def _lose(self, node: int, why: str) -> None:
        if opening := self._openings.pop(node, None):
            opening.close()
        if channel := self._agents.channels.get(node):
            channel.drain()  # its last words came before the news
        self._agents.lose([node], why)
