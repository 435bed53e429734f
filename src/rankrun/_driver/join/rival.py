"""Finds out whether another machine has node rank 0 too, in which case each would wait for the other.

A coordinator that stays alone knocks at its own job's address, as any node would. The name cannot tell: in
a container or behind a service, an address that is not this machine's may well lead here.
"""

import socket
from collections.abc import Callable

from rankrun._driver.context import JobContext
from rankrun._driver.join import vetting
from rankrun._driver.join.dialler import Dialler
from rankrun._driver.link import Link
from rankrun._wire.codec import DOWN, Message
from rankrun._wire.joining import Admitted

_ALONE_TIME = 1.0


class RivalSearch:
    """Calls `found` with the refusal of the coordinator at that address, unless it is this one."""

    def __init__(self, context: JobContext, found: Callable[[str], object]) -> None:
        rendezvous = context.plan.rendezvous
        assert rendezvous and rendezvous.host
        self._context, self._found, self._host = context, found, rendezvous.host
        self._dialler = Dialler(context.loop, [rendezvous.host], rendezvous.port, self._knock)
        self._timer = context.loop.later(_ALONE_TIME, self._dialler.dial)
        self._link: Link | None = None

    def cancel(self) -> None:
        self._timer.cancel()
        self._dialler.cancel()
        if self._link:
            self._link.close()

    def _knock(self, sock: socket.socket) -> None:
        candidate = vetting.candidate_of(self._context, sock)
        self._link = vetting.link_over(sock, self._context, self._host, DOWN)
        self._link.listener = self._heard
        self._link.send(candidate)

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        self.cancel()
        if isinstance(message, Admitted) and message.refusal:
            self._found(message.refusal)
