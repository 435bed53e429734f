"""Joins two sockets through one stream after another, and loses or repeats no byte when a stream breaks.

Each end keeps what it has read until the other has written it to its own socket, and sends all that again
on a new stream. Frames say where they belong, so the receiver drops what it has had. Both ends run this file.

    frame   its number                           its payload
    DATA    the bytes that came before it        the next bytes
    ACK     the bytes written to the socket      none. It is the heartbeat too
    END     all the bytes                        the sender's last word, in JSON
"""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from rankrun._wire.loop import Loop

WINDOW = 4 << 20
_MARKER = b"\0rankrun line\0"  # what comes before it is a wrapper's chatter
_HEAD = struct.Struct("!cQI")
_DATA, _ACK, _END = b"D", b"A", b"E"
_READ_SIZE = 256 << 10
_FRAME_SIZE = 60 << 10  # a stream that breaks within a frame has carried none of it

Word = dict[str, Any]


class ResumableLine:
    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        on_end: Callable[[Word], object],
        on_break: Callable[[], object],
    ) -> None:
        """Owns `sock`, and calls `on_end` once that has had all the other end's bytes."""
        self.heard: float | None = None  # when, on the present stream
        self.on_heard: Callable[[], object] = lambda: None  # on each stream's first frame
        self.on_eof: Callable[[], object] = lambda: None  # of the socket
        self._loop, self._sock, self._on_end, self._on_break = loop, sock, on_end, on_break
        self._kept, self._acked, self._sent = bytearray(), 0, 0  # _kept begins at byte number _acked
        self._undelivered, self._delivered = bytearray(), 0
        self._stream: tuple[int, int] | None = None
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._marked = self._owes_ack = self._owes_end = self._at_eof = self._ended = False
        self._own_word: Word | None = None
        self._their_word: Word | None = None
        sock.setblocking(False)
        self._watch_socket()

    @property
    def attached(self) -> bool:
        return self._stream is not None

    def attach(self, read_fd: int, write_fd: int, greeting: bytes = b"") -> None:
        """Goes on over this stream, and owns its descriptors."""
        self.detach()
        self._stream, self._sent = (read_fd, write_fd), self._acked
        self._incoming, self._outgoing = bytearray(), bytearray(greeting + _MARKER)
        self._marked, self._owes_end = False, self._own_word is not None
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        self._loop.on_readable(read_fd, self._receive)
        self.beat()

    def detach(self) -> None:
        for fd in set(self._stream or ()):
            self._loop.close_fd(fd)
        self._stream = self.heard = None

    def beat(self) -> None:
        self._owes_ack = True
        self._send()

    def end(self, word: Word) -> None:
        """Sends what the socket has to read at this moment, and then the word."""
        if self._own_word is None:
            while len(self._kept) < 2 * WINDOW and self._take():
                pass
            self._own_word, self._owes_end, self._at_eof = word, True, True
            self._watch_socket()
            self._send()

    def hang_up(self) -> None:
        """Lets the socket's other side read an end of file."""
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.detach()
        if self._sock.fileno() >= 0:
            self._loop.close_fd(self._sock.detach())

    def _watch_socket(self) -> None:
        if (fd := self._sock.fileno()) >= 0:
            self._loop.on_readable(fd, None if self._at_eof or len(self._kept) >= WINDOW else self._read)
            self._loop.on_writable(fd, self._deliver if self._undelivered else None)

    def _take(self) -> bool:
        try:
            data = self._sock.recv(_READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._kept += data
        self._at_eof = not data
        return bool(data)

    def _read(self) -> None:
        self._take()
        self._watch_socket()
        self._send()
        if self._at_eof:
            self.on_eof()

    def _deliver(self) -> None:
        if self._undelivered:
            try:
                count = self._sock.send(self._undelivered)
            except BlockingIOError:
                count = 0
            except OSError:  # nobody is left to read it
                count = len(self._undelivered)
            del self._undelivered[:count]
            self._delivered += count
            self._owes_ack = True
        self._watch_socket()
        self._send()
        if self._their_word is not None and not self._undelivered and not self._ended:
            self._ended = True
            self.hang_up()
            self._on_end(self._their_word)

    def _send(self) -> None:
        if not self._stream:
            return
        try:
            while self._outgoing or self._next_frames():
                del self._outgoing[: os.write(self._stream[1], self._outgoing)]
        except BlockingIOError:
            return self._loop.on_writable(self._stream[1], self._send)
        except OSError:
            pass  # its reading side tells of that, after what it still has
        self._loop.on_writable(self._stream[1], None)

    def _next_frames(self) -> bool:
        def add(kind: bytes, number: int, payload: bytes | bytearray = b"") -> None:
            self._outgoing += _HEAD.pack(kind, number, len(payload)) + payload

        if self._owes_ack:
            self._owes_ack = False
            add(_ACK, self._delivered)
        start = self._sent - self._acked
        if data := self._kept[start : start + _FRAME_SIZE]:
            add(_DATA, self._sent, data)
            self._sent += len(data)
        elif self._owes_end:
            self._owes_end = False
            add(_END, self._sent, json.dumps(self._own_word).encode())
        return bool(self._outgoing)

    def _receive(self) -> None:
        assert self._stream
        try:
            data = os.read(self._stream[0], _READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._incoming += data
        if not self._marked and _MARKER in self._incoming:
            self._marked, self._incoming = True, self._incoming.partition(_MARKER)[2]
        if not data or (self._marked and not self._parse()):
            self.detach()
            self._on_break()
        elif self._marked:
            is_first, self.heard = self.heard is None, self._loop.now()
            if is_first:
                self.on_heard()
            self._deliver()

    def _parse(self) -> bool:
        """Takes in the whole frames, and says whether they made sense."""
        while len(self._incoming) >= _HEAD.size:
            kind, number, size = _HEAD.unpack_from(self._incoming)
            have = self._delivered + len(self._undelivered)
            most = self._acked + len(self._kept) if kind == _ACK else have
            if kind not in (_DATA, _ACK, _END) or size > _FRAME_SIZE or number > most:
                return False
            if len(self._incoming) < _HEAD.size + size:
                break
            payload = self._incoming[_HEAD.size : _HEAD.size + size]
            del self._incoming[: _HEAD.size + size]
            if kind == _DATA:
                self._undelivered += payload[have - number :]
            elif kind == _END:
                self._their_word = json.loads(payload)
            elif number > self._acked:
                del self._kept[: number - self._acked]
                self._acked, self._sent = number, max(self._sent, number)
        return True
