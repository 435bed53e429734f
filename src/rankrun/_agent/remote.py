"""Reaches the driver from another machine, and finds this node's address, before the agent says Hello.

What fails here cannot be told over a channel. It raises StartError, which becomes the agent's last words.
"""

import contextlib
import os
import socket
import sys
from typing import TYPE_CHECKING, NamedTuple

from rankrun._base import install
from rankrun._base.errors import StartError
from rankrun._environ import network
from rankrun._wire import survey
from rankrun._wire.channel import Channel
from rankrun._wire.codec import Message, WireError
from rankrun._wire.frames import MARKER
from rankrun._wire.loop import Loop

if TYPE_CHECKING:
    from rankrun._wire.tls import Tls

_DIAL_TIME = 15.0
_SURVEY_TIME = 60.0


class Line(NamedTuple):
    """The connection to the driver."""

    fds: tuple[int, ...]
    ends: tuple[str, str]  # this machine's address and the driver's, where known
    tls: "Tls | None" = None


def reach(arguments: list[str]) -> Line:
    """Connects in the way that a remote agent's arguments name."""
    if install.is_copy():
        from rankrun._agent import copies

        copies.tend()
    way, first, *rest = arguments
    return over_login(int(first), int(rest[0])) if way == "login" else dial_back(int(first))


def over_login(read_fd: int, write_fd: int) -> Line:
    os.write(write_fd, MARKER)
    words = os.environ.get("SSH_CONNECTION", "").split()
    return Line((read_fd, write_fd), (words[2], words[0]) if len(words) == 4 else ("", ""))


def dial_back(node: int) -> Line:
    from rankrun._wire import secret

    if secret.TICKET_VARIABLE not in os.environ:
        raise StartError(
            f"the launcher did not pass on {secret.TICKET_VARIABLE}. Let it export that variable."
        )
    ticket = secret.Ticket.read(os.environ.pop(secret.TICKET_VARIABLE))
    if lack := secret.why_no_encryption():
        raise StartError(
            f"it cannot encrypt its connection, since {sys.executable} there {lack}. "
            "Name another build of Python with --python, or use --via ssh."
        )
    refusal = ""
    for sock in network.connections(ticket.addresses, ticket.port, _DIAL_TIME):
        with sock, contextlib.suppress(OSError):
            sock.settimeout(_DIAL_TIME)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            handshake = secret.Handshake(ticket.secret, node)
            try:
                sock.sendall(handshake.step(b""))
                while not handshake.proven:
                    sock.sendall(handshake.step(_record(sock)))
            except WireError as error:
                refusal = f"Something answered there, but {error}. "
                continue
            ends = sock.getsockname()[0], sock.getpeername()[0]
            return Line((sock.detach(),), ends, handshake.tls)
    raise StartError(
        f"it could not connect back to rankrun at port {ticket.port} of {', '.join(ticket.addresses)}. "
        f"{refusal}Start rankrun on a machine that the nodes can reach, "
        "or give its address with --local-addr."
    )


def find_address(loop: Loop, driver: Channel, line: Line) -> tuple[str, str]:
    """Takes part in the transport's survey, and gives this node's address and interface."""
    beacon = network.listen_everywhere()
    settled: list[survey.Settle] = []

    def turn_away() -> None:
        """Reads nothing, since a probe only asks whether a connection can be made."""
        with contextlib.suppress(OSError):
            beacon.accept()[0].close()

    def on_message(message: Message, _: bytes) -> None:
        if isinstance(message, survey.Survey):
            addresses = _likeliest_first(message, *line.ends)
            driver.send(survey.Addresses(os.uname().nodename, addresses, beacon.getsockname()[1]))
        elif isinstance(message, survey.Reach):
            driver.send(survey.Reached(*network.probe(message.addresses, message.port)))
        elif isinstance(message, survey.Settle):
            settled.append(message)
            driver.hold()  # what follows is for the Agent
            loop.stop()

    driver.listen(on_message, lambda _: os._exit(0))
    loop.on_readable(beacon.fileno(), turn_away)
    deadline = loop.later(_SURVEY_TIME, loop.stop)
    loop.run()
    deadline.cancel()
    if not settled:
        raise StartError(f"it heard nothing from rankrun for {_SURVEY_TIME:g} s. Check the network.")
    [(address, hub)] = settled
    if not hub:  # later nodes probe the hub while its job runs
        loop.close_fd(beacon.detach())
    return address, network.interface_of(address)


def _likeliest_first(request: survey.Survey, own_end: str, drivers_end: str) -> list[str]:
    """Orders this machine's addresses. One that leads to the job's other nodes, or the driver, is first."""
    outer = network.outer_addresses()

    def toward(host: str) -> str:
        found = [address for address in network.resolve(host) if address not in outer]
        return network.source_toward(found[0]) if found else ""

    if len(outer) == 1:
        return outer
    # A connection from this machine to itself works on any address, and so proves nothing.
    proven = "" if network.plain(drivers_end) in outer else network.plain(own_end)
    best = toward(request.peer) if request.peer else proven
    for host in request.others:
        best = best if best in outer else toward(host)
    return sorted(outer, key=lambda address: address != best) if best in outer else network.own_addresses()


def _record(sock: socket.socket) -> bytes:
    """Reads one TLS record and no further, since what follows the driver's proof is the channel's."""
    head = _receive(sock, 5)
    return head + _receive(sock, int.from_bytes(head[3:], "big"))


def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionError
        data += more
    return data
