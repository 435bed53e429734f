"""The socket at which agents dial back. Only those that prove the job's secret get any further."""

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rankrun._environ import network
from rankrun._wire import secret
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop, Timer

PROOF_TIME = 15.0
MAX_STRANGERS = 128  # unproven connections, besides one for each agent that is awaited


class _Caller(NamedTuple):
    sock: socket.socket
    challenge: bytes
    claim: bytearray
    deadline: Timer


class Door:
    """Lets each node in once, and closes when none is awaited."""

    def __init__(
        self, loop: Loop, nodes: int, addresses: list[str], on_agent: Callable[[int, Channel], object]
    ) -> None:
        self._loop, self._on_agent = loop, on_agent
        self._socket = network.listen_everywhere()
        self._callers: dict[int, _Caller] = {}  # oldest first
        self.awaited = set(range(nodes))
        self.ticket = secret.Ticket(os.urandom(secret.SIZE), self._socket.getsockname()[1], addresses)
        self._open()

    def forget(self, node: int) -> None:
        self.awaited.discard(node)
        if not self.awaited:
            self.close()

    def close(self) -> None:
        self.awaited.clear()
        for fd in list(self._callers):
            self._dismiss(fd)
        if self._socket.fileno() >= 0:
            self._loop.close_fd(self._socket.detach())

    def _open(self) -> None:
        if self.awaited:
            self._loop.on_readable(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        if len(self._callers) >= len(self.awaited) + MAX_STRANGERS:
            self._dismiss(next(iter(self._callers)))
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors
            if self._callers:
                return self._dismiss(next(iter(self._callers)))
            self._loop.on_readable(self._socket.fileno(), None)
            self._loop.later(0.5, self._open)
            return
        fd, challenge = sock.fileno(), os.urandom(secret.SIZE)
        deadline = self._loop.later(PROOF_TIME, partial(self._dismiss, fd))
        self._callers[fd] = _Caller(sock, challenge, bytearray(), deadline)
        self._loop.on_readable(fd, partial(self._hear, fd))
        with contextlib.suppress(OSError):  # the next read tells
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            sock.send(challenge)

    def _hear(self, fd: int) -> None:
        sock, challenge, claim, _ = self._callers[fd]
        try:
            data = sock.recv(secret.CLAIM_SIZE - len(claim))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        claim += data
        if data and len(claim) < secret.CLAIM_SIZE:
            return
        handshake = secret.check(self.ticket.secret, challenge, bytes(claim)) if data else None
        if not handshake or handshake.node not in self.awaited:
            return self._dismiss(fd)
        with contextlib.suppress(OSError):
            sock.send(handshake.driver_proof)
        channel = Channel(self._loop, self._release(fd), seals=handshake.driver_seals)
        self.forget(handshake.node)
        self._on_agent(handshake.node, channel)

    def _release(self, fd: int) -> int:
        caller = self._callers.pop(fd)
        caller.deadline.cancel()
        self._loop.on_readable(fd, None)
        return caller.sock.detach()

    def _dismiss(self, fd: int) -> None:
        os.close(self._release(fd))
