"""Messages over a pair of descriptors, without ever blocking the loop."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rankrun._wire.codec import Message, WireError, route_of
from rankrun._wire.frames import MAX_PAYLOAD, Decoder, frames
from rankrun._wire.loop import Loop

if TYPE_CHECKING:
    from rankrun._wire.tls import Tls

_READ_SIZE = 256 << 10


class Channel:
    """Sends and receives, and owns its descriptors. Urgent messages overtake bulk; each lane keeps order."""

    def __init__(
        self,
        loop: Loop,
        read_fd: int,
        write_fd: int | None = None,
        *,
        tls: "Tls | None" = None,
        payloads: bool = True,
    ) -> None:
        self._loop = loop
        self._read_fd = read_fd
        self._write_fd = read_fd if write_fd is None else write_fd
        self._tls = tls
        self._decoder = Decoder(payloads=payloads)
        self._urgent: deque[Iterator[bytes]] = deque()
        self._bulk: deque[Iterator[bytes]] = deque()
        self._unsent = memoryview(b"")
        self._writable = True
        self._held = False
        self._on_message: Callable[[Message, bytes], object] = lambda message, payload: None
        self._on_close: Callable[[str], object] = lambda why: None
        self.heard = self._loop.now()
        self.closed = False
        os.set_blocking(self._read_fd, False)
        os.set_blocking(self._write_fd, False)

    @property
    def descriptors(self) -> set[int]:
        return set() if self.closed else {self._read_fd, self._write_fd}

    def listen(
        self, on_message: Callable[[Message, bytes], object], on_close: Callable[[str], object]
    ) -> None:
        """Starts to deliver. `on_close` is told why the other end is gone: nothing, for an end of file."""
        self._on_message, self._on_close = on_message, on_close
        self._loop.on_readable(self._read_fd, self._read)
        if self._held:
            self._held = False
            self._loop.post(self._deliver)

    def hold(self) -> None:
        """Deliver nothing more until the next `listen`."""
        self._held = True
        self._loop.on_readable(self._read_fd, None)

    def send(self, message: Message, payload: bytes = b"") -> None:
        if self.closed or not self._writable:
            return
        lane = self._bulk if route_of(message).bulk or len(payload) > MAX_PAYLOAD else self._urgent
        lane.append(frames(message, payload))
        if not self._unsent:
            self._write()

    def drain(self) -> None:
        """Delivers all that has arrived."""
        while not (self.closed or self._held) and self._read():
            pass

    def close(self) -> None:
        for fd in self.descriptors:
            self._loop.close_fd(fd)
        self.closed = True
        self._urgent.clear()
        self._bulk.clear()

    def _read(self) -> bool:
        try:
            data = os.read(self._read_fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._fail("")
            return False
        self.heard = self._loop.now()
        try:
            self._decoder.feed(self._tls.decrypt(data) if self._tls else data)
        except WireError as error:
            self._fail(str(error))
            return False
        self._deliver()
        return True

    def _deliver(self) -> None:
        try:
            while not (self.closed or self._held) and (received := self._decoder.next()):
                self._on_message(*received)
        except WireError as error:
            self._fail(str(error))

    def _fail(self, why: str) -> None:
        self.close()
        self._on_close(why)

    def _write(self) -> None:
        try:
            while self._unsent or self._next_frame():
                self._unsent = self._unsent[os.write(self._write_fd, self._unsent) :]
        except BlockingIOError:
            self._loop.on_writable(self._write_fd, self._write)
            return
        except OSError:
            # Go on reading: what the peer said before it went may tell why.
            self._writable = False
        self._loop.on_writable(self._write_fd, None)

    def _next_frame(self) -> bool:
        while lane := self._urgent or self._bulk:
            if frame := next(lane[0], None):
                self._unsent = memoryview(self._tls.encrypt(frame) if self._tls else frame)
                return True
            lane.popleft()
        return False
