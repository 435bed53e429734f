"""Prints the logs of several ranks and attempts as one, in the order in which their lines arrived."""

import heapq
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import BinaryIO

from rankrun._base.text import whole_lines
from rankrun._records import tail
from rankrun._records.ledger import ledgers_in
from rankrun._records.times import TIMES, TimeMark, TimesReader

_POLL = 0.1
_READ_AHEAD = 32 << 20  # bytes for all ranks, so that no log is opened for each line


def is_possible(folder: str, job: str) -> bool:
    """Tells whether the times are there, or are not needed since nothing was printed."""
    logs = [log for logs in tail.index_of(folder, job).values() for log in logs]
    if logs and logs[0].ledger and _files_of_times(folder):
        return True
    return not any(os.path.getsize(log.path) for log in logs if os.path.exists(log.path))


def _files_of_times(folder: str) -> list[str]:
    """Lists them. Joined nodes that share the folder have one each."""
    paths = (ledger.file(TIMES) for ledger in ledgers_in(folder))
    return [path for path in paths if path and os.path.exists(path)]


def show(folder: str, job: str, ranks: list[int] | None, out: BinaryIO, running: Callable[[], bool]) -> None:
    """Prints the lines of these ranks or of all, and then what is added for as long as the job is running."""
    readers: dict[str, TimesReader] = {}
    merger, waiting = _Merger(ranks, out), deque[TimeMark]()
    while True:
        goes_on = running()
        readers |= {path: TimesReader(path) for path in _files_of_times(folder) if path not in readers}
        news = [reader.new_marks() for reader in readers.values()]
        waiting.extend(heapq.merge(*news, key=lambda mark: (mark.attempt, mark.time)))
        merger.index = tail.index_of(folder, job)  # after the marks, so that it has their logs
        while waiting and merger.print_up_to(waiting[0], last=not goes_on):
            waiting.popleft()
        if not goes_on:
            merger.finish()
        out.flush()
        if not goes_on:
            return
        time.sleep(_POLL)


class _Merger:
    def __init__(self, ranks: list[int] | None, out: BinaryIO) -> None:
        self.index: dict[int, list[tail.RankLog]] = {}
        self._ranks, self._out = set(ranks or ()), out
        self._attempt = 0
        self._sources: dict[int, _Lines] = {}
        self._stamp = b" " * 12

    def print_up_to(self, mark: TimeMark, *, last: bool) -> bool:
        """Returns False if the log is being moved or cut just now, so that the mark has to wait."""
        if mark.attempt < self._attempt:
            return True  # the file was thinned, and is being read again
        while self._attempt < mark.attempt:
            self._next_attempt()
        seconds, part = divmod(mark.time, 1000)
        self._stamp = b"%s.%03d" % (time.strftime("%H:%M:%S", time.localtime(seconds)).encode(), part)
        return self._print(mark.rank, mark.end, last=last) or last

    def finish(self) -> None:
        moved = [log.attempt for logs in self.index.values() for log in logs if log.attempt is not None]
        while self._attempt <= max(moved, default=-1):
            self._next_attempt()
        self._print_the_rest(self.index)

    def _next_attempt(self) -> None:
        # The log at the top is a later attempt's, unless a joined node has yet to move it.
        moved = [
            rank for rank, logs in self.index.items() if any(log.attempt == self._attempt for log in logs)
        ]
        self._print_the_rest({*moved, *self._sources})
        self._attempt, self._sources = self._attempt + 1, {}
        self._out.write(b"[rankrun: restart %d]\n" % self._attempt)

    def _print_the_rest(self, ranks: Iterable[int]) -> None:
        """Prints what has no mark: an unfinished line, or what came after rankrun had ended or was killed."""
        self._stamp = b" " * len(self._stamp)
        for rank in sorted(ranks):
            self._print(rank, None, last=True)

    def _print(self, rank: int, end: int | None, *, last: bool) -> bool:
        logs = self.index.get(rank, [])
        logs = [log for log in logs if log.attempt == self._attempt] or [
            log for log in logs if not log.retired
        ]
        if not logs or (self._ranks and rank not in self._ranks):
            return True
        source = self._sources.setdefault(rank, _Lines())
        label = b"%s [rank %d] " % (self._stamp, rank)
        size = min(max(_READ_AHEAD // len(self.index), 4096), 1 << 20)
        return source.give(logs[-1], end, size, last, lambda line: self._out.write(label + line + b"\n"))


class _Lines:
    """Hands out one log's lines, up to a position in its rank's output."""

    def __init__(self) -> None:
        self._data, self._used = b"", 0  # a piece of the log, and how much of it has been handed out
        self._position = 0  # at the end of that piece
        self._is_cut = False  # it is the line that stands for a cut, and is handed out whole
        self._unfinished = b""

    def give(
        self, log: tail.RankLog, end: int | None, size: int, last: bool, take: Callable[[bytes], object]
    ) -> bool:
        """Without an `end` it gives all. Returns False if the log cannot be read just now."""
        while end is None or self._position - (len(self._data) - self._used) < end:
            if self._used == len(self._data):
                piece = tail.piece_of(log, self._position, size, last)
                if piece is None:
                    return False
                self._is_cut = piece[1] - self._position != len(piece[0])
                (self._data, self._position), self._used = piece, 0
                if not self._data:
                    break
            stop = len(self._data)
            if end is not None and not self._is_cut:
                stop -= max(0, self._position - end)
            lines, self._unfinished = whole_lines(self._unfinished + self._data[self._used : stop])
            self._used = stop
            for line in lines:
                take(line)
        if end is None and self._unfinished:
            take(self._unfinished)
        return True
