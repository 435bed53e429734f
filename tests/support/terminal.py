"""A real pseudo-terminal for a command, and what a person would see on it."""

import contextlib
import fcntl
import os
import re
import struct
import termios

from support.waiting import until

_TOKEN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|.", re.DOTALL)


def screen(data):
    """The rows that these bytes leave on an endless terminal. The last is the cursor's."""
    rows, y, x = [[]], 0, 0
    for token in _TOKEN.findall(data.decode(errors="replace")):
        if token == "\r":
            x = 0
        elif token == "\n":
            y, x = y + 1, 0
            rows += [[]] * (y == len(rows))
        elif token == "\x1b[K":
            del rows[y][x:]
        elif token == "\x1b[A":
            y = max(0, y - 1)
        elif len(token) == 1:
            rows[y] += " " * (x - len(rows[y]))
            rows[y][x : x + 1] = token
            x += 1
    return ["".join(row).rstrip() for row in rows]


class Terminal:
    def __init__(self, cli, *words, columns=100, **options):
        self._ours, theirs = os.openpty()
        os.set_blocking(self._ours, False)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
        self.first_modes = self.modes
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        # As its controlling terminal, so that a typed Ctrl-C becomes a signal.
        self.job = cli.start(
            *words, prefix=["setsid", "--ctty"], start_new_session=False, **streams | options
        )
        os.close(theirs)
        self._data = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._ours)

    @property
    def modes(self):
        return termios.tcgetattr(self._ours)

    @property
    def rows(self):
        return screen(self.data)

    @property
    def data(self):
        with contextlib.suppress(OSError):  # nothing more for now, or ever
            while data := os.read(self._ours, 1 << 16):
                self._data += data
        return self._data

    def type(self, text):
        os.write(self._ours, text.encode())

    def wait_for(self, text, count=1):
        try:
            until(lambda: "\n".join(self.rows).count(text) >= count, repr(text))
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen shows {self.rows}") from None

    def wait(self):
        """The exit status."""
        until(lambda: self.rows and self.job.popen.poll() is not None, "the command to end")
        return self.job.popen.returncode
