"""Finds this machine's addresses and interfaces, and which of another machine's addresses answer.

The standard library cannot list an interface's addresses, so that goes through the C library.
"""

import contextlib
import ctypes
import errno
import selectors
import socket
import sys
import time
from collections.abc import Iterator, Sequence

LOOPBACK = "127.0.0.1"

_PROBE_TIME = 4.0
_PREFERENCE_TIME = 0.2
_UP = 1
# Where the address lies in a sockaddr, and its length.
_LAYOUTS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class _InterfaceAddress(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interfaces() -> dict[str, str]:
    """Maps each address that is up to its interface, IPv4 first. Link-local IPv6 addresses are left out."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return {}
    found, pointer = {}, first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        if entry.flags & _UP and entry.address and (address := _address_at(entry.address)):
            found[address] = entry.name.decode(errors="replace")
        pointer = entry.next
    libc.freeifaddrs(first)
    return {address: found[address] for address in sorted(found, key=lambda address: ":" in address)}


def interface_for(host: str) -> str:
    """Returns the interface that has this address or name of this machine; empty if it is neither."""
    return next(filter(None, map(interface_of, resolve(host))), "")


def interface_of(address: str) -> str:
    """Returns the interface that has this address; empty if it is not this machine's."""
    return interfaces().get(LOOPBACK if is_loopback(address) else plain(address), "")


def is_loopback(address: str) -> bool:
    return plain(address).startswith("127.") or address == "::1"


def plain(address: str) -> str:
    """Unwraps an IPv4 address, which a socket of both families reports in IPv6's form."""
    return address.removeprefix("::ffff:") if "." in address else address


def outer_addresses() -> list[str]:
    """Lists those at which another machine might reach this one; loopback only if there is no other."""
    return [address for address in interfaces() if not is_loopback(address)] or [LOOPBACK]


def own_addresses() -> list[str]:
    """Orders the outer addresses: first that of the machine's name, then those of the default route."""
    named, routed, table = resolve(socket.gethostname()), _default_interface(), interfaces()
    return sorted(outer_addresses(), key=lambda address: (address not in named, table.get(address) != routed))


def resolve(host: str) -> list[str]:
    try:
        return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def source_toward(host: str) -> str:
    """Returns the address from which this machine would connect to `host`, if any. Sends nothing."""
    for address in resolve(host):
        try:
            with socket.socket(_family(address), socket.SOCK_DGRAM) as sock:
                sock.connect((address, 9))
                return str(sock.getsockname()[0])
        except OSError:
            continue
    return ""


def listen_everywhere(port: int = 0) -> socket.socket:
    """Opens a socket that does not block, on all addresses and by default on a free port."""
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    sock = socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=dual)
    sock.setblocking(False)
    return sock


def probe(addresses: Sequence[str], port: int) -> tuple[str, str]:
    """Connects to the first address that answers, and returns this end and that. Both are empty if none."""
    own = interfaces()  # many machines have the same private address for their containers
    foreign = [address for address in addresses if address not in own]
    for sock in connections(foreign, port, _PROBE_TIME, _PREFERENCE_TIME):
        with sock, contextlib.suppress(OSError):
            return sock.getsockname()[0], sock.getpeername()[0]
    return "", ""


def connections(
    addresses: Sequence[str], port: int, seconds: float, head_start: float = 0
) -> Iterator[socket.socket]:
    """Tries all addresses at once, and yields a socket for each that answers in time.

    For the first `head_start` seconds an address is held back while an earlier one is undecided.
    The caller closes the sockets that it is given.
    """
    began = time.monotonic()
    left = [sock for address in addresses if (sock := _begin(address, port))]
    try:
        with selectors.DefaultSelector() as undecided:
            for sock in left:
                undecided.register(sock, selectors.EVENT_WRITE)
            while left:
                waited = time.monotonic() - began
                eligible = left[:1] if waited < head_start else left
                if made := [sock for sock in eligible if sock not in undecided.get_map()]:
                    left.remove(made[0])
                    yield made[0]
                    continue
                if waited >= seconds:
                    return
                for key, _ in undecided.select((head_start if waited < head_start else seconds) - waited):
                    undecided.unregister(key.fd)
                    [sock] = (sock for sock in left if sock.fileno() == key.fd)
                    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        left.remove(sock)
                        sock.close()
    finally:
        for sock in left:
            sock.close()


def _begin(address: str, port: int) -> socket.socket | None:
    try:
        sock = socket.socket(_family(address))
    except OSError:
        return None  # this machine has no IPv6
    sock.setblocking(False)
    if sock.connect_ex((address, port)) in (0, errno.EINPROGRESS):
        return sock
    sock.close()
    return None


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _address_at(pointer: int) -> str:
    head = ctypes.string_at(pointer, 2)
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    if family not in _LAYOUTS:
        return ""
    offset, size = _LAYOUTS[family]
    address = socket.inet_ntop(family, ctypes.string_at(pointer + offset, size))
    return "" if address.startswith("fe80:") else address


def _default_interface() -> str:
    try:
        with open("/proc/net/route", encoding="latin-1") as routes:
            return next((row[0] for row in map(str.split, routes) if row[1:2] == ["00000000"]), "")
    except OSError:
        return ""
