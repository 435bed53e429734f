"""Notes when the ranks' lines arrive, for `rankrun logs --merge`. See _records/times.py."""

import time
from collections.abc import Callable

from rankrun._records.times import TimeMark
from rankrun._wire.loop import Loop, Timer

_PAUSE = 0.1  # between two writes
_TOGETHER = 10  # milliseconds, within which one rank's lines share a mark if no other's come between


class LineTimes:
    """Gathers marks on the driver's thread, and hands them to `write` a few times a second."""

    def __init__(self, loop: Loop, write: Callable[[bytes], object]) -> None:
        self._loop, self._write = loop, write
        self._attempt = 0
        self._sizes: dict[int, int] = {}
        self._marks: list[TimeMark] = []
        self._timer: Timer | None = None

    def begin(self, attempt: int) -> None:
        self._attempt, self._sizes = attempt, {}

    def add(self, rank: int, data: bytes) -> None:
        before = self._sizes.get(rank, 0)
        self._sizes[rank] = end = before + len(data)
        if before and b"\n" not in data:  # a progress bar would use up the room
            return
        now, marks = time.time_ns() // 1_000_000, self._marks
        if marks and marks[-1][:2] == (self._attempt, rank) and now - marks[-1].time < _TOGETHER:
            now = marks.pop().time
        marks.append(TimeMark(self._attempt, rank, end, now))
        self._timer = self._timer or self._loop.later(_PAUSE, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        marks, self._marks, self._timer = self._marks, [], None
        if marks:
            self._write(b"".join(mark.line for mark in marks))
