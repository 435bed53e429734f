"""Carries this process's standard input to a rank 0 on another machine."""

import os

from rankrun._driver.link import Link
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.messages import Input

_WINDOW = 256 << 10
_BACKGROUND_POLL = 0.5


class StdinForwarder:
    def __init__(self, loop: Loop, link: Link) -> None:
        self._loop, self._link = loop, link
        self._room = _WINDOW
        self._timer: Timer | None = None
        self._paused = self._ended = False
        self._arm()

    def taken(self, size: int) -> None:
        self._room += size
        self._arm()

    def pause(self, paused: bool) -> None:
        """While a debugger has the terminal."""
        self._paused = paused
        self._arm()

    def close(self) -> None:
        self._ended = True
        self._arm()

    def _arm(self) -> None:
        self._disarm()
        if self._room > 0 and not self._paused and not self._ended:
            try:
                self._loop.on_readable(0, self._read)
            except (OSError, ValueError):  # a plain file cannot be waited for, and need not be
                self._timer = self._loop.later(0, self._read)

    def _disarm(self) -> None:
        self._loop.on_readable(0, None)
        if self._timer:
            self._timer.cancel()

    def _read(self) -> None:
        if _in_background():  # reading would stop this process
            self._disarm()
            self._timer = self._loop.later(_BACKGROUND_POLL, self._arm)
            return
        try:
            data = os.read(0, 64 << 10)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._link.send(Input(), data)
        self._room -= len(data)
        self._ended = not data
        self._arm()


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
