"""Messages to frames and back, with no I/O.

A frame is a fixed prefix (version, role, two lengths), a JSON header and opaque bytes. A long payload
is cut into PART frames and a LAST one that has the header, so that urgent WHOLE frames can pass
between them.
"""

import struct
from collections.abc import Iterator

from rankrun._wire.codec import Message, WireError, decode, encode

VERSION = 1
MAX_HEADER = 16 << 20
MAX_PAYLOAD = 1 << 20
MARKER = b"\n--- rankrun agent ---\n"

_PREFIX = struct.Struct(">BBII")
_WHOLE, _PART, _LAST = range(3)


def frames(message: Message, payload: bytes = b"") -> Iterator[bytes]:
    """Cuts a message into frames, lazily, so that a payload queued for many peers is held only once."""
    view, role = memoryview(payload), _WHOLE
    while len(view) > MAX_PAYLOAD:
        yield _PREFIX.pack(VERSION, _PART, 0, MAX_PAYLOAD) + view[:MAX_PAYLOAD]
        view, role = view[MAX_PAYLOAD:], _LAST
    header = encode(message)
    yield _PREFIX.pack(VERSION, role, len(header), len(view)) + header + view


class Decoder:
    """Takes bytes in any portions and gives back messages with their payloads."""

    def __init__(self, *, payloads: bool = True) -> None:
        self._max_payload = MAX_PAYLOAD if payloads else 0
        self._buffer = bytearray()
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> tuple[Message, bytes] | None:
        """The next message, or None until more bytes have been fed."""
        while len(self._buffer) >= _PREFIX.size:
            version, role, header_size, payload_size = _PREFIX.unpack_from(self._buffer)
            if version != VERSION:
                raise WireError(f"protocol version {version}, where {VERSION} was expected")
            oversized = header_size > MAX_HEADER or payload_size > self._max_payload
            if oversized or role > _LAST or (role == _PART and payload_size != MAX_PAYLOAD):
                raise WireError("malformed or oversized frame")
            middle = _PREFIX.size + header_size
            frame = self._take(middle + payload_size)
            if frame is None:
                break
            payload = frame[middle:]
            if role != _WHOLE:
                self._parts.append(payload)
                if role == _PART:
                    continue
                payload, self._parts = b"".join(self._parts), []
            return decode(frame[_PREFIX.size : middle]), payload
        return None

    def _take(self, size: int) -> bytes | None:
        if len(self._buffer) < size:
            return None
        with memoryview(self._buffer) as view:
            frame = bytes(view[:size])
        del self._buffer[:size]
        return frame
