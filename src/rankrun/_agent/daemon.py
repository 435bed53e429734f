"""The agent that --keep-warm leaves behind. It serves one driver after another, so that its template stays.

It ends when none has come for a while. Its arguments are a socket to the first driver, the name under
which later ones find it, and `held` if its starter stays as its parent. Remote drivers come by usher.py.
"""

import contextlib
import os
import socket
from typing import NamedTuple, NoReturn

from rankrun._agent import guardian, kept
from rankrun._agent.agent import Agent, hello_at
from rankrun._base import install
from rankrun._records import registry
from rankrun._wire.channel import Channel
from rankrun._wire.codec import WireError
from rankrun._wire.frames import Decoder
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.presence import Hello
from rankrun._wire.visits import Attach

_VISIT_TIME = 2.0


def main(arguments: list[str]) -> NoReturn:
    fd, family = int(arguments[0]), arguments[1]
    os.set_inheritable(fd, False)
    if "held" not in arguments and os.fork():  # the driver must not be left with a child
        os._exit(0)
    os.chdir("/")
    guardian_gone = guardian.split([fd])
    if install.is_copy():
        from rankrun._agent import copies

        copies.tend()
    if first := _receive(socket.socket(fileno=fd), None):
        daemon = _Daemon(Loop(), family, first)
        try:
            daemon.serve(first.hello, guardian_gone)
        finally:
            daemon.withdraw()
    os._exit(0)


class _Visitor(NamedTuple):
    fd: int
    tidy: int  # closing it tells the driver that nothing of its job is left
    keep_warm: float
    hello: Hello


def _receive(sock: socket.socket, seconds: float | None) -> _Visitor | None:
    """Makes the driver's standard input, or its login's variables, this process's own."""
    fds: list[int] = []
    with sock, contextlib.suppress(OSError, WireError):
        sock.settimeout(seconds)
        data, fds, _, _ = socket.recv_fds(sock, 4096, 2)
        decoder = Decoder()
        decoder.feed(data)
        while not (received := decoder.next()) and (data := sock.recv(64 << 10)):
            decoder.feed(data)
        visit = received and received[0]
        if isinstance(visit, Attach) and len(fds) == 2:
            os.dup2(fds[0], 0)
            os.close(fds[0])
            os.set_inheritable(fds[1], False)
            return _Visitor(sock.detach(), fds[1], visit.keep_warm, _take_on(visit))
    for fd in fds:
        os.close(fd)
    return None


def _take_on(visit: Attach) -> Hello:
    if not (login := visit.login):
        return hello_at()
    os.environ.clear()
    os.environ.update(login.env)
    return hello_at(login.address, login.interface)._replace(gpus=login.gpus)


class _Daemon(Agent):
    def __init__(self, loop: Loop, family: str, visitor: _Visitor) -> None:
        super().__init__(loop, Channel(loop, visitor.fd))
        self._templates.visit = 1
        self._family, self._name = family, f"{family}-{os.getpid()}"
        self._visitor = visitor
        self._door: socket.socket | None = None
        self._idle: Timer | None = None
        self._is_retiring = False
        loop.on_signals([kept.RETIRE], lambda _: self._retire())

    def withdraw(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self._door:
            registry.remove(self._name)
            self._loop.close_fd(self._door.detach())
            self._door = None

    def _driver_gone(self) -> None:
        if self._attempt:
            return super()._driver_gone()
        self._templates.end_visit()
        template = self._templates.trunk
        if self._is_retiring or not template or not self._open_door(template.holds):
            return self._loop.stop()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.close(self._visitor.tidy)
        self._idle = self._loop.later(self._visitor.keep_warm, self._loop.stop)

    def _detach(self) -> None:
        super()._detach()
        os.close(self._visitor.tidy)

    def _on_signal(self, number: int) -> None:
        super()._on_signal(number)
        if self._door and not self._templates.trunk:
            self._loop.stop()

    def _retire(self) -> None:
        self._is_retiring = True
        if self._door:
            self._loop.stop()

    def _open_door(self, packages: list[str]) -> bool:
        if any(entry.id.startswith(self._family) for entry in registry.entries()):
            return False  # of commands that ran together, one leaves its template
        try:
            self._door = registry.listen(self._name)
            self._door.setblocking(False)
            self._loop.on_readable(self._door.fileno(), self._accept)
            registry.register(
                self._name, "template", f"keeps {', '.join(packages) or 'Python'} warm", pid=os.getpid()
            )
        except OSError:
            return False
        return True

    def _accept(self) -> None:
        assert self._door
        with contextlib.suppress(OSError):
            if visitor := _receive(self._door.accept()[0], _VISIT_TIME):
                self.withdraw()
                self._visitor, self._driver = visitor, Channel(self._loop, visitor.fd)
                self._greet(visitor.hello)
