"""A pod's first process. It runs each client's script, reaps orphans, and decides when the pod ends.

A client greets it with a line of JSON on every stream: its `id`, its `script`, its `lease`, and the `terms`
below. A client that has had no stream for its lease is gone, and its script reads an end of file, at which an
agent stops its ranks. SIGTERM does the same to every script. With no client left, the pod ends after:

    fetch_wait   if ranks have written files that have not come back
    keep         if the last client took its leave, and asked for that
    a moment     otherwise

With `detached`, every other process of the container counts as a client, and SIGTERM is passed to the orphans
among them: the driver, and the gate.
"""

import contextlib
import glob
import json
import os
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

from rankrun._transport.kubernetes.line import ResumableLine, Word
from rankrun._wire.loop import Loop

_TICK = 0.5
_MOMENT = 2.0  # for a last frame to leave, and for the client to read why the pod ends
_FIRST_CLIENT_TIME = 60.0
_KEPT_WORDS = 8 << 10


def main(folder: str) -> NoReturn:
    os.environ.setdefault("XDG_STATE_HOME", folder)
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{folder}/door")
        door.listen()
        Keeper(Loop(), door).serve()
    os._exit(0)


def has_unfetched() -> bool:
    return bool(glob.glob(glob.escape(os.environ["XDG_STATE_HOME"]) + "/rankrun/projects/*/*/unfetched"))


def _company() -> Iterator[tuple[int, int]]:
    """Yields the container's other processes, and their parents. A pod's containers may see each other's."""
    own = os.readlink("/proc/self/ns/mnt")
    for pid in os.listdir("/proc"):
        with contextlib.suppress(OSError):
            if pid.isdigit() and int(pid) != os.getpid() and os.readlink(f"/proc/{pid}/ns/mnt") == own:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    yield int(pid), int(file.read().rpartition(b")")[2].split()[1])


class _Client:
    def __init__(self, loop: Loop, greeting: Word, on_leave: Callable[[], object]) -> None:
        self._loop, self._lease = loop, greeting["lease"]
        self._words, self._seen, self._has_left = b"", loop.now(), False
        self._on_leave = on_leave
        self._visitor: socket.socket | None = None
        ours, theirs = socket.socketpair()
        self._errors, errors = os.pipe()
        with theirs:
            sources = enumerate((theirs.fileno(), theirs.fileno(), errors))
            self.pid: int | None = os.posix_spawnp(
                "sh",
                ["sh", "-c", greeting["script"]],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in sources],
                setpgroup=0,
                setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
            )
        os.close(errors)
        os.set_blocking(self._errors, False)
        loop.on_readable(self._errors, self._read_errors)
        self.line = ResumableLine(loop, ours, self._leave, self._show_out)

    @property
    def is_over(self) -> bool:
        return not self.pid and (self._has_left or self._is_overdue())

    def attach(self, visitor: socket.socket, read_fd: int, write_fd: int) -> None:
        self._show_out()
        self._visitor, self._seen = visitor, self._loop.now()
        self.line.attach(read_fd, write_fd)

    def tick(self) -> None:
        # A silent stream may be a suspended client's. The agent knows, and has a lease of its own.
        if self.pid and self.line.attached:
            self._seen = self._loop.now()
        self.line.beat()
        if self._is_overdue():
            self.line.hang_up()

    def script_ended(self) -> None:
        self.pid, self._seen = None, self._loop.now()
        self._read_errors()
        self.line.end({"words": self._words.decode(errors="replace"), "unfetched": has_unfetched()})

    def close(self) -> None:
        self.line.close()
        self._show_out()

    def _is_overdue(self) -> bool:
        return bool(self._loop.now() - self._seen > self._lease)

    def _leave(self, word: Word) -> None:
        self._has_left = True
        self._on_leave()

    def _show_out(self) -> None:
        """Ends the door's process, and so its stream."""
        if self._visitor:
            self._visitor.close()

    def _read_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._errors >= 0:
                data = os.read(self._errors, 64 << 10)
                self._words = (self._words + data)[-_KEPT_WORDS:]
                if not data:
                    self._loop.close_fd(self._errors)
                    self._errors = -1


class Keeper:
    def __init__(self, loop: Loop, door: socket.socket) -> None:
        self._loop, self._door = loop, door
        self._clients: dict[str, _Client] = {}
        self._past: set[str] = set()
        self._terms: Word = {"fetch_wait": 0, "detached": False}
        self._busy_at, self._held_until = loop.now(), loop.now() + _FIRST_CLIENT_TIME
        self._terminated = False

    def serve(self) -> None:
        self._loop.on_signals([signal.SIGCHLD, signal.SIGTERM], self._on_signal)
        self._loop.on_readable(self._door.fileno(), self._accept)
        self._tick()
        self._loop.run()

    def _accept(self) -> None:
        visitor = self._door.accept()[0]
        self._loop.on_readable(visitor.fileno(), partial(self._greet, visitor))

    def _greet(self, visitor: socket.socket) -> None:
        """Hears from a door, which passes on its stream, and then the client's greeting."""
        self._loop.on_readable(visitor.fileno(), None)
        fds: list[int] = []
        with contextlib.suppress(OSError, ValueError):
            visitor.settimeout(_MOMENT)
            fds = socket.recv_fds(visitor, 1, 2)[1]
            for fd in fds:
                os.set_inheritable(fd, False)
            with visitor.makefile("rb") as text:
                greeting = json.loads(text.readline())
            if client := self._client_for(greeting):
                return client.attach(visitor, *fds)
        visitor.close()
        for fd in fds:
            os.close(fd)

    def _client_for(self, greeting: Word) -> _Client | None:
        name = greeting["id"]
        if name not in self._clients and name not in self._past and not self._terminated:
            terms = greeting["terms"]
            self._terms = {name: max(value, terms[name]) for name, value in self._terms.items()}
            self._held_until = self._loop.now()
            self._clients[name] = _Client(self._loop, greeting, partial(self._hold, terms["keep"]))
        return self._clients.get(name)

    def _hold(self, seconds: float) -> None:
        self._held_until = self._loop.now() + seconds

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._terminated = True
            for client in self._clients.values():
                client.line.end({"terminated": True})
                client.line.hang_up()
            for pid, parent in _company() if self._terms["detached"] else ():
                if parent == os.getpid():
                    os.kill(pid, signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                for client in self._clients.values():
                    if client.pid == pid:
                        client.script_ended()

    def _tick(self) -> None:
        now = self._loop.now()
        for name, client in list(self._clients.items()):
            client.tick()
            if client.pid or not (client.is_over or self._terminated):
                self._busy_at = now
            elif not client.line.attached:
                self._past.add(name)
                self._clients.pop(name).close()
        if self._terms["detached"] and any(_company()):
            self._busy_at = now
        if now - self._busy_at > _MOMENT and (self._terminated or not self._has_reason_to_stay(now)):
            return self._loop.stop()
        self._loop.later(_TICK, self._tick)

    def _has_reason_to_stay(self, now: float) -> bool:
        return now < self._held_until or (now - self._busy_at < self._terms["fetch_wait"] and has_unfetched())
