"""Finds, for each node, an address over which a connection to another node has worked.

A node's name may resolve to loopback, and the interface that the driver came by need not lead to the
other nodes. So the first agent to answer becomes the hub, and each agent on another machine connects
to it. The two ends of that connection are the two nodes' addresses.
"""

from collections.abc import Callable
from functools import partial

from rankrun._transport.base import Listener
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.messages import Message
from rankrun._wire.survey import Addresses, Reach, Reached, Settle, Survey

# A hub that is still alone by then takes its likeliest address, since a job may do without the rest.
_COMPANY_TIME = 3.0


class AddressDiscovery:
    def __init__(
        self, loop: Loop, hosts: list[str], peer: str, listener: Listener, on_close: Callable[[int], object]
    ) -> None:
        self._loop, self._hosts, self._peer = loop, hosts, peer
        self._listener, self._on_close = listener, on_close
        self._request = Survey(peer, [host.rpartition("@")[2] for host in list(dict.fromkeys(hosts))[:2]])
        self.unsettled = set(range(len(hosts)))
        self.channels: dict[int, Channel] = {}  # of the unsettled nodes
        self._found: dict[int, Addresses] = {}
        self._probing: dict[int, int] = {}  # to which hub
        self._beside_hub: list[int] = []
        self._hub: int | None = None
        self._hub_address = ""
        self._timer: Timer | None = None
        self._warned = False

    def add(self, node: int, channel: Channel) -> None:
        self.channels[node] = channel
        channel.listen(partial(self._on_message, node), lambda _: self._on_close(node))
        channel.send(self._request)

    def drop(self, node: int) -> None:
        self.unsettled.discard(node)
        if channel := self.channels.pop(node, None):
            channel.close()
        if node == self._hub:
            self._hub, self._hub_address = None, ""
            waiting, self._beside_hub = self._beside_hub, []
            for other in waiting:
                self._advance(other)
        elif node in self._beside_hub:
            self._beside_hub.remove(node)
        self._settle_hub_if_alone()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self.channels:
            self.channels.popitem()[1].close()
        self.unsettled.clear()

    def _on_message(self, node: int, message: Message, _: bytes) -> None:
        if isinstance(message, Addresses):
            self._found[node] = message
            self._advance(node)
        elif isinstance(message, Reached):
            self._probed(node, message)
        self._settle_hub_if_alone()

    def _advance(self, node: int) -> None:
        if node not in self.unsettled:
            return
        own = self._found[node]
        if self._peer:
            return self._settle(node, own.addresses[0])
        if self._hub is None:
            self._hub = node
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.later(_COMPANY_TIME, self._settle_hub)
        hub = self._found[self._hub]
        if (own.host, set(own.addresses)) != (hub.host, set(hub.addresses)):
            self._probing[node] = self._hub
            self.channels[node].send(Reach(self._hub_addresses(hub), hub.port))
        elif self._hub_address:
            self._settle(node, self._hub_address)
        else:
            self._beside_hub.append(node)

    def _probed(self, node: int, probed: Reached) -> None:
        hub = self._probing.pop(node)
        if hub == self._hub and probed.theirs:
            self._settle_hub(probed.theirs)
        if hub != self._hub or probed.theirs not in ("", self._hub_address):
            return self._advance(node)  # the hub or its address changed meanwhile
        if not probed.theirs and not self._warned:
            self._warned = True
            self._listener.warn(
                f"{self._hosts[node]} cannot connect to {self._hosts[hub]} at "
                f"{', '.join(self._hub_addresses(self._found[hub]))}, so their ranks may not reach each "
                "other. Check the routes and the firewall between them."
            )
        self._settle(node, probed.own or self._found[node].addresses[0])

    def _hub_addresses(self, hub: Addresses) -> list[str]:
        return [self._hub_address] if self._hub_address else hub.addresses

    def _settle_hub_if_alone(self) -> None:
        if len(self._beside_hub) == len(self.unsettled):
            self._settle_hub()

    def _settle_hub(self, address: str = "") -> None:
        if self._hub is None or self._hub_address:
            return
        address = self._hub_address = address or self._found[self._hub].addresses[0]
        waiting, self._beside_hub = self._beside_hub, []
        for node in waiting:
            self._settle(node, address)

    def _settle(self, node: int, address: str) -> None:
        if channel := self.channels.pop(node, None):
            self.unsettled.remove(node)
            channel.send(Settle(address, hub=node == self._hub and bool(self.unsettled)))
            self._listener.connected(node, channel)
