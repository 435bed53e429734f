"""Finds, for each node, an address over which a connection to another node has worked. It does no I/O.

A node's name may resolve to loopback, and the interface that the driver came by need not lead to the
other nodes. So the first agent to answer becomes the hub, and each agent on another machine connects
to it. The two ends of that connection are the two nodes' addresses. For each node:

    state       event                                             it is sent  next state
    awaited     its agent comes                                   Survey      surveyed
    surveyed    Addresses, and the job has a peer already         Settle      settled
                Addresses on the hub's machine, the hub's too                 beside hub
                Addresses on another machine                      Reach       probing
    probing     Reached                                           Settle      settled
                Reached, but the hub or its address has changed               as for its Addresses
    beside hub  the hub has its address: a probe has reached it,  Settle      settled
                no other node is left, or none came in time
                the hub is dropped                                            as for its Addresses
    any         drop                                                          dropped
"""

from collections.abc import Callable

from rankrun._wire.codec import Message
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.survey import Addresses, Reach, Reached, Settle, Survey

# A hub that is still alone by then takes its likeliest address, since a job may do without the rest.
COMPANY_TIME = 3.0


class AddressDiscovery:
    def __init__(
        self,
        loop: Loop,
        hosts: list[str],
        peer: str,
        send: Callable[[int, Message], object],
        warn: Callable[[str], object],
    ) -> None:
        self._loop, self._hosts, self._peer, self._send, self._warn = loop, hosts, peer, send, warn
        self._survey = Survey(peer, [host.rpartition("@")[2] for host in list(dict.fromkeys(hosts))[:2]])
        self._unsettled = set(range(len(hosts)))  # in any state but settled and dropped
        self._found: dict[int, Addresses] = {}
        self._probing: dict[int, int] = {}  # to which hub
        self._beside_hub: list[int] = []
        self._hub: int | None = None
        self._hub_address = ""
        self._timer: Timer | None = None
        self._warned = False

    def add(self, node: int) -> None:
        self._send(node, self._survey)

    def hear(self, node: int, message: Message) -> None:
        if isinstance(message, Addresses):
            self._found[node] = message
            self._advance(node)
        elif isinstance(message, Reached):
            self._probed(node, message)
        self._settle_hub_if_alone()

    def drop(self, node: int) -> None:
        self._unsettled.discard(node)
        if node in self._beside_hub:
            self._beside_hub.remove(node)
        if node == self._hub:
            self._hub, self._hub_address = None, ""
            waiting, self._beside_hub = self._beside_hub, []
            for other in waiting:
                self._advance(other)
        self._settle_hub_if_alone()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._unsettled.clear()

    def _advance(self, node: int) -> None:
        """Acts on the node's Addresses."""
        if node not in self._unsettled:
            return
        own = self._found[node]
        if self._peer:
            return self._settle(node, own.addresses[0])
        if self._hub is None:
            self._hub = node
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.later(COMPANY_TIME, self._settle_hub)
        hub = self._found[self._hub]
        if (own.host, set(own.addresses)) != (hub.host, set(hub.addresses)):
            self._probing[node] = self._hub
            self._send(node, Reach(self._addresses_of(hub), hub.port))
        elif self._hub_address:
            self._settle(node, self._hub_address)
        else:
            self._beside_hub.append(node)

    def _probed(self, node: int, reached: Reached) -> None:
        hub = self._probing.pop(node)
        if hub == self._hub and reached.theirs:
            self._settle_hub(reached.theirs)
        if hub != self._hub or reached.theirs not in ("", self._hub_address):
            return self._advance(node)
        if not reached.theirs and not self._warned:
            self._warned = True
            self._warn(
                f"{self._hosts[node]} cannot connect to {self._hosts[hub]} at "
                f"{', '.join(self._addresses_of(self._found[hub]))}, so their ranks may not reach each "
                "other. Check the routes and the firewall between them."
            )
        self._settle(node, reached.own or self._found[node].addresses[0])

    def _addresses_of(self, hub: Addresses) -> list[str]:
        return [self._hub_address] if self._hub_address else hub.addresses

    def _settle_hub_if_alone(self) -> None:
        if len(self._beside_hub) == len(self._unsettled):
            self._settle_hub()

    def _settle_hub(self, address: str = "") -> None:
        if self._hub is None or self._hub_address:
            return
        address = self._hub_address = address or self._found[self._hub].addresses[0]
        waiting, self._beside_hub = self._beside_hub, []
        for node in waiting:
            self._settle(node, address)

    def _settle(self, node: int, address: str) -> None:
        if node in self._unsettled:
            self._unsettled.remove(node)
            self._send(node, Settle(address, hub=node == self._hub and bool(self._unsettled)))
