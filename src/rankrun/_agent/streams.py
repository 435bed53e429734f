"""The agent's ends of a child's standard streams."""

import os
from collections.abc import Callable

from rankrun._wire.loop import Loop

_READ_SIZE = 64 << 10
_DRAIN_READS = 256  # empties any pipe, but does not follow a descendant that goes on writing


class OutputPipe:
    """A pipe, or with columns a pseudo-terminal, whose other end a child writes to."""

    def __init__(self, loop: Loop, columns: int, on_data: Callable[[bytes], object]) -> None:
        self._loop, self._on_data = loop, on_data
        self._fd, self.child_end = _terminal(columns) if columns else os.pipe()
        os.set_blocking(self._fd, False)
        self.flow(True)

    @property
    def is_open(self) -> bool:
        return self._fd >= 0

    def flow(self, on: bool) -> None:
        if self._fd >= 0:
            self._loop.on_readable(self._fd, self._read if on else None)

    def drain(self) -> None:
        for _ in range(_DRAIN_READS):
            if self._fd < 0 or not self._read():
                break

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.close_fd(self._fd)
            self._fd = -1

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # how a terminal says end of file
        if data:
            self._on_data(data)
        else:
            self.close()
        return bool(data)


class InputPipe:
    """A pipe that a child reads. The sender waits for on_taken, which bounds what is held here."""

    def __init__(self, loop: Loop, on_taken: Callable[[int], object]) -> None:
        self._loop, self._on_taken = loop, on_taken
        self.child_end, self._fd = os.pipe()
        self._pending = b""
        self._ended = False
        os.set_blocking(self._fd, False)

    def feed(self, data: bytes) -> None:
        """Queues data for the child. Empty data is the end of the file."""
        if self._fd >= 0:
            self._pending += data
            self._ended = not data
            self._loop.on_writable(self._fd, self._write)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.close_fd(self._fd)
            self._fd = -1

    def _write(self) -> None:
        try:
            written = os.write(self._fd, self._pending)
        except BlockingIOError:
            return
        except OSError:
            return self.close()
        self._pending = self._pending[written:]
        self._on_taken(written)
        if not self._pending:
            self._loop.on_writable(self._fd, None)
            if self._ended:
                self.close()


def _terminal(columns: int) -> tuple[int, int]:
    """Opens a pseudo-terminal, on which a rank draws colours and progress bars as on the user's."""
    import fcntl
    import struct
    import termios

    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # pass bytes unchanged
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    return ours, theirs
