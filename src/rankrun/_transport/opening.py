"""Reads a login's standard output up to its agent's marker, and gives rankrun to a stub that asks for it."""

import os
from collections.abc import Callable

from rankrun._transport.bundle import Delivery
from rankrun._transport.stub import WANTED
from rankrun._wire.channel import Channel
from rankrun._wire.frames import MARKER
from rankrun._wire.loop import Loop


class Opening:
    def __init__(self, loop: Loop, fd: int, done: Callable[[Channel | None], object]) -> None:
        """Takes over the socket that is the input and output of `bootstrap.over_stdio`'s script.

        `done` gets the channel to the agent, or None if the line ended before that.
        """
        self._loop, self._fd, self._done = loop, fd, done
        self._tail = b""
        self._delivery: Delivery | None = None
        os.set_blocking(fd, False)
        loop.on_readable(fd, self._read)

    @property
    def is_copying(self) -> bool:
        return self._delivery is not None

    def close(self) -> None:
        """Gives the line up, unless `done` has been called."""
        if self._fd >= 0:
            self._loop.close_fd(self._release())

    def _read(self) -> None:
        """Nothing follows either marker, since the stub and the agent wait to be spoken to."""
        try:
            data = os.read(self._fd, 64 << 10)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        heard = self._tail + data
        self._tail = heard[-max(len(MARKER), len(WANTED)) :]
        if not data:
            self.close()
            self._done(None)
        elif MARKER in heard:
            self._done(Channel(self._loop, self._release()))
        elif WANTED in heard and not self._delivery:
            self._delivery = Delivery(self._loop, self._fd)

    def _release(self) -> int:
        if self._delivery:
            self._delivery.cancel()
        fd, self._fd = self._fd, -1
        self._loop.on_readable(fd, None)
        return fd
