"""Lets a thread that may block talk over a loop's channel, with few bytes under way however large a file."""

import json
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rankrun._shipping.messages import Bytes, Trouble
from rankrun._wire.codec import Message, WireError, decode, encode
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Cargo, Taken

_WINDOW = 4 << 20
_M = TypeVar("_M", bound=Message)


class LineCut(Exception):
    """The other end is gone, or cannot go on. The text is a clause."""


class CargoLine:
    """`hear` and `cut` are for the loop, and the rest for one thread at a time."""

    def __init__(self, loop: Loop, send: Callable[[Message, bytes], object]) -> None:
        self._loop, self._send = loop, send
        self._changed = threading.Condition()
        self._inbox: deque[tuple[str, bytes]] = deque()
        self._under_way = 0
        self.why_cut = ""

    def hear(self, message: Message, payload: bytes) -> None:
        with self._changed:
            if isinstance(message, Taken):
                self._under_way -= message.size
            elif isinstance(message, Cargo):
                self._inbox.append((message.body, payload))
            self._changed.notify()

    def cut(self, why: str) -> None:
        with self._changed:
            self.why_cut = self.why_cut or why
            self._changed.notify()

    def send(self, body: Message, payload: bytes = b"") -> None:
        """Raises LineCut."""
        if isinstance(body, Bytes):
            with self._changed:
                self._changed.wait_for(lambda: self._under_way < _WINDOW or self._inbox or self.why_cut)
                self._under_way += len(payload)
            if self._inbox or self.why_cut:  # an end that takes bytes speaks only to give up
                self.receive(Trouble)
        self._loop.post(partial(self._send, Cargo(encode(body).decode()), payload))

    def receive(self, kind: type[_M]) -> tuple[_M, bytes]:
        """Raises LineCut."""
        with self._changed:
            self._changed.wait_for(lambda: self._inbox or self.why_cut)
            if self.why_cut:
                raise LineCut(self.why_cut)
            text, payload = self._inbox.popleft()
        try:
            body = decode(text.encode())
        except WireError:
            body = ()
        if isinstance(body, Trouble) or not isinstance(body, kind):
            self.cut(body.why if isinstance(body, Trouble) else "its rankrun is another build, and misspoke.")
            raise LineCut(self.why_cut)
        if isinstance(body, Bytes):
            self._loop.post(partial(self._send, Taken(len(payload)), b""))
        return body, payload

    def ask(self, request: Message, kind: type[_M], payload: bytes = b"") -> tuple[_M, bytes]:
        self.send(request, payload)
        return self.receive(kind)


def packed(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
