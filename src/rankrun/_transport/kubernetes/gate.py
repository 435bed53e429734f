"""Lets the driver of a detached job, which is in pod 0 and has no kubectl, start agents in the other pods.

Each pod has a gate, which runs a command for whoever proves the job's secret, over TLS. `reach` is the other
end, and stands where ssh would. Both are part of the keeper's program.
"""

import contextlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, NoReturn

from rankrun._transport.kubernetes.keeper import has_unfetched
from rankrun._wire.codec import WireError
from rankrun._wire.secret import Handshake, why_no_encryption

_HEAD = struct.Struct("!BI")
_INPUT, _OUTPUT, _ERRORS, _STATUS = range(4)
_READ_SIZE = 64 << 10
_HANDSHAKE_TIME = 20.0
_FAILED = 255
_NO_NEW_POD = "`kubectl get events` says why. A detached job cannot replace a pod."


class _Tunnel:
    """Carries pieces of several kinds. One thread may receive, and any may send."""

    def __init__(self, sock: socket.socket, handshake: Handshake, *, begins: bool) -> None:
        self._sock, self._tls, self._buffer = sock, handshake.tls, b""
        self._using_tls, self._sending = threading.Lock(), threading.Lock()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.settimeout(_HANDSHAKE_TIME)
        if begins:
            sock.sendall(handshake.step(b""))
        while not handshake.proven:
            sock.sendall(handshake.step(self._more()))
        sock.settimeout(None)

    def send(self, kind: int, data: bytes) -> None:
        with self._sending:
            with self._using_tls:
                records = self._tls.encrypt(_HEAD.pack(kind, len(data)) + data)
            self._sock.sendall(records)

    def receive(self) -> tuple[int, bytes]:
        kind, size = _HEAD.unpack(self._take(_HEAD.size))
        return kind, self._take(size)

    def pour(self, fd: int, kind: int) -> None:
        """Sends all that can be read, and then an empty piece."""
        with contextlib.suppress(OSError):
            while data := os.read(fd, _READ_SIZE):
                self.send(kind, data)
        with contextlib.suppress(OSError):
            self.send(kind, b"")

    def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            data = self._more()
            with self._using_tls:
                self._buffer += self._tls.decrypt(data)
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        return taken

    def _more(self) -> bytes:
        if not (data := self._sock.recv(_READ_SIZE)):
            raise ConnectionError(0, "the connection was closed")
        return data


def _beside(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def open_gate(folder: str) -> NoReturn:
    """Says its port, reads what the job's pods share, and leaves a gate behind when its input ends."""
    if lack := why_no_encryption():
        sys.exit(f"a detached job's pods encrypt their connections, and its Python {lack}.")
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
    print(listener.getsockname()[1], flush=True)
    shared = json.loads(text := sys.stdin.readline() or sys.exit())
    with open(os.open(f"{folder}/peers.json", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(text)
    client_gone, client_there = os.pipe()
    if os.fork():
        print("open", flush=True)
        sys.stdin.read()
        os._exit(0)
    os.close(client_there)
    for fd in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    _Gate(bytes.fromhex(shared["secret"])).serve(listener, client_gone, *shared["patience"])
    os._exit(0)


class _Gate:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._sessions: set[_Tunnel] = set()
        self._terminated = False

    def serve(self, listener: socket.socket, client_gone: int, patience: float, fetch_wait: float) -> None:
        """Returns once the client has gone and no command has run for a time, which files make longer."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        busy_at = time.monotonic()
        while not self._terminated:
            idle = time.monotonic() - busy_at
            if idle > patience and not (idle < fetch_wait and has_unfetched()):
                break
            if select.select([listener], [], [], 0.2)[0]:
                with contextlib.suppress(OSError):
                    _beside(self._session, listener.accept()[0])
            if self._sessions or not select.select([client_gone], [], [], 0)[0]:
                busy_at = time.monotonic()
        for tunnel in list(self._sessions):
            with contextlib.suppress(OSError):
                tunnel.send(_STATUS, f"its pod was evicted or deleted. {_NO_NEW_POD}".encode())

    def _session(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, WireError):
            tunnel, pipe = _Tunnel(sock, Handshake(self._secret), begins=False), subprocess.PIPE
            process = subprocess.Popen(
                [b"sh", b"-c", tunnel.receive()[1]], stdin=pipe, stdout=pipe, stderr=pipe
            )
            assert process.stdin and process.stdout and process.stderr
            self._sessions.add(tunnel)
            try:
                _beside(_feed, tunnel, process.stdin)
                errors = _beside(tunnel.pour, process.stderr.fileno(), _ERRORS)
                tunnel.pour(process.stdout.fileno(), _OUTPUT)
                process.wait()
                errors.join()
                tunnel.send(_STATUS, b"")
            finally:
                self._sessions.remove(tunnel)


def _feed(tunnel: _Tunnel, target: IO[bytes]) -> None:
    with contextlib.suppress(OSError, WireError), target:
        while data := tunnel.receive()[1]:
            target.write(data)
            target.flush()


def reach(folder: str, node: str, command: str) -> NoReturn:
    """Runs a shell command in that pod, with this process's streams."""
    if node == "0":
        os.execvp("sh", ["sh", "-c", command])
    with open(f"{folder}/peers.json", "rb") as file:
        shared = json.load(file)
    try:
        sock = socket.create_connection(tuple(shared["gates"][int(node)]), _HANDSHAKE_TIME)
        tunnel = _Tunnel(sock, Handshake(bytes.fromhex(shared["secret"]), 0), begins=True)
        tunnel.send(_INPUT, os.fsencode(command))
        _beside(tunnel.pour, 0, _INPUT)
        while (piece := tunnel.receive())[0] != _STATUS:
            stream = sys.stdout.buffer if piece[0] == _OUTPUT else sys.stderr.buffer
            stream.write(piece[1])
            stream.flush()
        why = piece[1].decode()
    except (OSError, WireError) as error:
        why = f"its pod has ended, or a network policy hides it from pod 0 ({error}). {_NO_NEW_POD}"
    os.write(2, why.encode())
    os._exit(_FAILED if why else 0)
