"""Listens for the agents that dial back, and lets through only those that prove the job's secret.

Anyone on the network can reach the port, so strangers are limited in time and in number. A stub that proves
the secret is sent the bundle, signed with it, and its agent then calls anew.
"""

import contextlib
import hmac
import os
import socket
from collections.abc import Callable
from functools import partial

from rankrun._environ import network
from rankrun._transport.bundle import Delivery
from rankrun._transport.stub import WANTED
from rankrun._wire import secret
from rankrun._wire.channel import Channel
from rankrun._wire.codec import WireError
from rankrun._wire.loop import Loop, Timer

PROOF_TIME = 15.0
MAX_STRANGERS = 128  # unproven connections, besides one for each agent that is awaited
_READ_SIZE = 4096


class _Stranger:
    def __init__(self, sock: socket.socket, handshake: secret.Handshake, deadline: Timer) -> None:
        self.sock, self.handshake, self.deadline = sock, handshake, deadline
        self.opening = b""  # its first bytes, as many as a stub's request has
        self.delivery: Delivery | None = None


class DialBackListener:
    """Lets each node in once, and closes when none is awaited."""

    def __init__(
        self, loop: Loop, nodes: int, addresses: list[str], on_agent: Callable[[int, Channel], object]
    ) -> None:
        self._loop, self._on_agent = loop, on_agent
        self._socket = network.listen_everywhere()
        self._strangers: dict[int, _Stranger] = {}  # oldest first
        self.awaited = set(range(nodes))
        self.ticket = secret.Ticket(os.urandom(secret.SIZE), self._socket.getsockname()[1], addresses)
        self._request = WANTED + self._signed(WANTED)
        self._listen()

    def forget(self, node: int) -> None:
        self.awaited.discard(node)
        if not self.awaited:
            self.close()

    def close(self) -> None:
        self.awaited.clear()
        for fd in list(self._strangers):
            self._dismiss(fd)
        if self._socket.fileno() >= 0:
            self._loop.close_fd(self._socket.detach())

    def _listen(self) -> None:
        if self.awaited:
            self._loop.on_readable(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        if len(self._strangers) >= len(self.awaited) + MAX_STRANGERS:
            self._dismiss(next(iter(self._strangers)))
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors
            if self._strangers:
                return self._dismiss(next(iter(self._strangers)))
            self._loop.on_readable(self._socket.fileno(), None)
            self._loop.later(0.5, self._listen)
            return
        fd = sock.fileno()
        deadline = self._loop.later(PROOF_TIME, partial(self._dismiss, fd))
        self._strangers[fd] = _Stranger(sock, secret.Handshake(self.ticket.secret), deadline)
        self._loop.on_readable(fd, partial(self._hear, fd))
        with contextlib.suppress(OSError):  # the next read tells
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def _hear(self, fd: int) -> None:
        stranger = self._strangers[fd]
        sock, handshake = stranger.sock, stranger.handshake
        try:
            if not (data := sock.recv(_READ_SIZE)):
                return self._dismiss(fd)
            stranger.opening = (stranger.opening + data)[: len(self._request)]
            if stranger.opening[0] == WANTED[0]:  # no TLS record begins so
                return self._hear_stub(fd, stranger)
            reply = handshake.step(data)
            if handshake.proven and handshake.node not in self.awaited:
                return self._dismiss(fd)
            sock.send(reply)  # all replies together are far less than a socket holds
        except BlockingIOError:
            return
        except (OSError, WireError):
            return self._dismiss(fd)
        if not handshake.proven:
            return
        channel = Channel(self._loop, self._release(fd), tls=handshake.tls)
        self.forget(handshake.node)
        self._on_agent(handshake.node, channel)

    def _hear_stub(self, fd: int, stranger: _Stranger) -> None:
        if len(stranger.opening) < len(self._request):
            return
        if stranger.delivery or not hmac.compare_digest(stranger.opening, self._request):
            return self._dismiss(fd)
        stranger.deadline.cancel()  # many nodes may share a slow link
        stranger.delivery = Delivery(self._loop, fd, self._signed)

    def _signed(self, data: bytes) -> bytes:
        return hmac.digest(self.ticket.secret, data, "sha256")

    def _release(self, fd: int) -> int:
        stranger = self._strangers.pop(fd)
        stranger.deadline.cancel()
        if stranger.delivery:
            stranger.delivery.cancel()
        self._loop.on_readable(fd, None)
        return stranger.sock.detach()

    def _dismiss(self, fd: int) -> None:
        os.close(self._release(fd))
