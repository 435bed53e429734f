"""Keeps the books for both connectors: their launchers' processes, and which agents have come or are lost.

An agent that has come takes part in the AddressDiscovery, and only then is its channel given to the driver.
"""

import signal
from collections.abc import Callable, Iterable
from functools import partial

from rankrun._transport.addresses import AddressDiscovery
from rankrun._transport.base import AgentRequest
from rankrun._transport.launcher_process import LauncherProcess, end_all
from rankrun._wire.channel import Channel
from rankrun._wire.codec import Message
from rankrun._wire.survey import Settle

IS_UP = "its agent runs, and is looking for the other nodes"

_CLEAN_UP_TIME = 3.0
_TROUBLED_CLEAN_UP_TIME = 0.5


class RemoteAgents:
    def __init__(self, request: AgentRequest, on_close: Callable[[int], object], address: str = "") -> None:
        """`on_close` is told of a node whose channel closes before the driver has it."""
        self.launchers: dict[int, LauncherProcess] = {}  # several nodes may share one
        self.channels: dict[int, Channel] = {}
        self.lost: set[int] = set()
        self.closed = False
        self._request, self._on_close, self._address = request, on_close, address
        self._surveyed: dict[int, Channel] = {}  # those that the driver does not have yet
        self._discovery = AddressDiscovery(
            request.loop, request.hosts, request.peer, self._send, request.listener.warn
        )

    def arrive(self, node: int, channel: Channel) -> None:
        self.channels[node] = self._surveyed[node] = channel
        channel.listen(partial(self._hear, node), lambda _: self._on_close(node))
        if self._address:
            self._send(node, Settle(self._address, hub=False))
        else:
            self._discovery.add(node)

    def lose(self, nodes: Iterable[int], why: str) -> None:
        for node in nodes:
            if node not in self.lost and not self.closed:
                self.lost.add(node)
                self._request.listener.lost(node, why.strip())
                if channel := self._surveyed.pop(node, None):
                    channel.close()
                self._discovery.drop(node)

    @property
    def is_healthy(self) -> bool:
        """A launcher ends when all its agents have, and one that is cut off or still queued never does."""
        recently = self._request.loop.now() - self._request.options.node_timeout / 2
        heard = sum(channel.heard > recently for channel in self.channels.values())
        return heard == len(self._request.hosts) and not self.lost

    def close(self) -> None:
        healthy = self.is_healthy
        self.closed = True
        self._discovery.close()
        while self._surveyed:
            self._surveyed.popitem()[1].close()
        with self._request.cleanup:
            seconds = _CLEAN_UP_TIME if healthy else _TROUBLED_CLEAN_UP_TIME
            end_all(set(self.launchers.values()), seconds, signal.SIGTERM)

    def _hear(self, node: int, message: Message, payload: bytes) -> None:
        self._discovery.hear(node, message)

    def _send(self, node: int, message: Message) -> None:
        self._surveyed[node].send(message)
        if isinstance(message, Settle):
            self._request.listener.connected(node, self._surveyed.pop(node))
