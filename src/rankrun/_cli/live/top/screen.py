"""Shows a feed: live on a terminal, which it leaves as it was, and otherwise as one table."""

import contextlib
import json
import os
import select
import signal
import sys
import tempfile
import termios
import tty
from collections.abc import Callable
from typing import Any

from rankrun._base.files import write_all
from rankrun._cli.live.printing import fail, say
from rankrun._cli.live.top import table
from rankrun._cli.live.top.table import Glance

# A screen of its own, with no cursor and no wrapping of lines.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_ENDING = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TICK = 0.2  # how soon a new size of the window shows


def watch(feed: Callable[[], int]) -> int:
    """Returns in both processes: in the fork with the feed's status."""
    for number in _ENDING:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    reader, writer = os.pipe()
    with tempfile.TemporaryFile() as complaints:
        if not (pid := os.fork()):
            os.setsid()  # keys are for the screen
            os.close(reader)
            for stream, fd in enumerate([os.open(os.devnull, os.O_RDONLY), writer, complaints.fileno()]):
                os.dup2(fd, stream)
            return feed()
        os.close(writer)
        lines = _FeedLines(reader)
        try:
            is_live = os.isatty(1) and os.environ.get("TERM") != "dumb"
            status = _Screen().run(lines) if is_live else _once(lines)
        finally:
            if not lines.ended:
                os.kill(pid, signal.SIGTERM)
            os.close(reader)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status is not None:
            return status
        complaints.seek(0)
        write_all(2, complaints.read())
    if lines.last and not code:
        say(f"rankrun: job {lines.last['id']} has ended. `rankrun report {lines.last['id']}` says how.")
    return code if code >= 0 else 128 - code


class _FeedLines:
    def __init__(self, fd: int) -> None:
        self.fd, self.ended = fd, False
        self.last: Glance | None = None
        self._rest = b""

    def read(self) -> None:
        data = os.read(self.fd, 1 << 20)
        self.ended = not data
        *whole, self._rest = (self._rest + data).split(b"\n")
        if whole:
            self.last = json.loads(whole[-1])


def _once(lines: _FeedLines) -> int | None:
    """Like `_Screen.run`, it returns the exit status, or None if the feed ended first."""
    while not (lines.last or lines.ended):
        lines.read()
    if not lines.last:
        return None
    if lines.last.get("silent"):
        return fail(f"job {lines.last['id']} {table.SILENT}")
    say("\n".join(table.lines_of(lines.last)))
    return 0


class _Screen:
    def __init__(self) -> None:
        self._modes: list[Any] | None = None  # the keyboard's, while they are changed
        self._is_taken = False
        self._drawn: object = None

    def run(self, lines: _FeedLines) -> int | None:
        signal.signal(signal.SIGTSTP, self._suspend)
        try:
            while not lines.ended:
                ready = select.select([lines.fd, *[0] * bool(self._modes)], [], [], _TICK)[0]
                if 0 in ready and self._modes and b"q" in (os.read(0, 64) or b"q"):
                    return 0
                if lines.fd in ready:
                    lines.read()
                if lines.last:
                    self._draw(lines.last)
        finally:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            self._give_back()
        return None

    def _draw(self, glance: Glance) -> None:
        if not self._is_taken:
            self._take()
        size = os.get_terminal_size(1)
        if self._drawn != (glance, size):
            self._drawn = glance, size
            rows = table.lines_of(glance, size.columns or 80, size.lines or 24)
            rows = [f"\x1b[1m{row}\x1b[m" if row.lstrip().startswith("RANK ") else row for row in rows]
            # Each row is cleared first, since clearing after a full one would take its last character.
            text = "\x1b[H\x1b[K" + "\n\x1b[K".join(rows) + "\n\x1b[J" * (len(rows) < (size.lines or 24))
            write_all(1, text.encode(sys.stdout.encoding, "replace"))

    def _take(self) -> None:
        self._is_taken, self._drawn = True, None
        if os.isatty(0):
            self._modes = termios.tcgetattr(0)
            tty.setcbreak(0, termios.TCSANOW)
        write_all(1, _ENTER.encode())

    def _give_back(self) -> None:
        modes, was_taken, self._modes, self._is_taken = self._modes, self._is_taken, None, False
        with contextlib.suppress(OSError, termios.error):  # the terminal may be gone
            if was_taken:
                write_all(1, _LEAVE.encode())
            if modes:
                termios.tcsetattr(0, termios.TCSAFLUSH, modes)

    def _suspend(self, number: int, frame: object) -> None:
        self._give_back()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.signal(number, self._suspend)
