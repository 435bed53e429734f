"""Defines the hidden file that says when the ranks' lines reached rankrun, since a log has only their bytes.

After a heading it has a line for each mark, in the order of arrival. A mark counts all that its rank has
printed, so it still holds when a log is cut, and any mark may be dropped: its lines then go with the next.
"""

import contextlib
from typing import NamedTuple

TIMES = "times"  # its role in the ledger
HEADING = b"rankrun: attempt, rank, bytes so far, and milliseconds since 1970\n"


class TimeMark(NamedTuple):
    attempt: int
    rank: int
    end: int
    time: int

    @property
    def line(self) -> bytes:
        return b"%d %d %d %d\n" % self


def marks_in(text: bytes) -> list[TimeMark]:
    """Passes over the heading, and whatever a full disk has left of a line."""
    marks = []
    for line in text.split(b"\n")[:-1]:
        try:  # noqa: SIM105
            marks.append(TimeMark(*map(int, line.split())))
        except (ValueError, TypeError):
            pass
    return marks


def thinned(marks: list[TimeMark], most: int) -> list[TimeMark]:
    """Keeps the newest as they are, and of the others a rank's last in each period, as short as will do."""
    room = most // 2
    older, newest = marks[:-room], marks[-room:]
    span = max(mark.time for mark in marks) - min(mark.time for mark in marks)
    period = max(1, span // room)
    while len(older) > room and period <= 2 * span + 1:
        last = {(one.attempt, one.rank, one.time // period): place for place, one in enumerate(older)}
        older, period = [older[place] for place in sorted(last.values())], period * 2
    return older[-room:] + newest


class TimesReader:
    """Follows one such file, which its writer may replace with a thinner one."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset, self._last = 0, b""  # what stood just before that offset

    def new_marks(self) -> list[TimeMark]:
        """Returns those since the last call, or all again if the file is another by now."""
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            text = file.read()
            text = text[: text.rfind(b"\n") + 1]
            self._offset, self._last = self._offset + len(text), (self._last + text[-64:])[-64:]
            return marks_in(text)
        return []
