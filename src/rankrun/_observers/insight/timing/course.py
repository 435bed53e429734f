"""Keeps the course of a job for its timeline. When the periods grow too many, pairs of them merge."""

import json
import linecache
import os
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rankrun._driver.observing import JobView
from rankrun._model.timeline import TIMELINE, TIMELINE_FORMAT, HotLine, Series, Timeline
from rankrun._observers.insight.timing.messages import LOADING, WAITING, Profile

_MOST_PERIODS, _LEAST_PERIODS, _MOST_CELLS = 240, 8, 60_000
_MOST_LINES = 200

_Line = tuple[str, str]  # where, and doing what


class _Cell(NamedTuple):
    """One rank in one period. Two are joined by adding the first fields."""

    seconds: float
    waiting: float
    loading: float
    timed: float  # the steps whose length is known
    step_seconds: float  # of all those
    metered: float  # the seconds for which its use of cores is known
    cpu_seconds: float
    step: int
    memory: int | None
    gpu_memory: int | None
    line: tuple[float, _Line | None]  # with its seconds

    def joined(self, later: "_Cell") -> "_Cell":
        sums = [one + other for one, other in zip(self[:7], later[:7], strict=True)]
        peaks = [
            max(one or 0, other or 0) or None for one, other in zip(self[8:10], later[8:10], strict=True)
        ]
        if self.line[1] == later.line[1]:
            line = self.line[0] + later.line[0], self.line[1]
        else:
            line = max(self.line, later.line, key=lambda its: its[0])
        return _Cell._make([*sums, later.step or self.step, *peaks, line])


class Course:
    def __init__(self, job: JobView, attempts: list[list[float]]) -> None:
        self._job, self._attempts = job, attempts
        self._folder, self._began = job.folder, time.time() - job.clock.now()
        self._periods: list[tuple[float, dict[int, _Cell]]] = []  # each with its end
        self._open: dict[int, _Cell] = {}
        self._rounds, self._span = 0, 1  # in the open period, and in a whole one
        self._lines: dict[_Line, array[float]] = {}  # each rank's seconds
        self._size = 0

    def add(self, profile: Profile) -> None:
        self._size = max(self._size, len(self._job.ranks))
        lines: dict[_Line, float] = {}
        for one in profile.places:
            lines[one.where, one.doing] = lines.get((one.where, one.doing), 0) + one.seconds
        seconds = sum(lines.values())
        steps = max(profile.beats, 1) * bool(profile.step_seconds)
        metered = (seconds or 1) * (profile.cpu is not None)
        named = [(its, line) for line, its in lines.items() if line[0]]
        cell = _Cell(
            seconds,
            sum(its for (_, doing), its in lines.items() if doing == WAITING),
            sum(its for (_, doing), its in lines.items() if doing == LOADING),
            steps,
            steps * profile.step_seconds,
            metered,
            metered * (profile.cpu or 0),
            profile.step,
            profile.memory,
            profile.gpu_memory,
            max(named, default=(0, None)),
        )
        _add(self._open, profile.rank, cell)
        for its, line in named:
            self._count(line, profile.rank, its)

    def end_round(self) -> None:
        self._rounds += 1
        if self._rounds >= self._span:
            self.end_period()

    def end_period(self) -> None:
        if not self._open:
            return
        self._periods.append((self._job.clock.now(), self._open))
        self._open, self._rounds = {}, 0
        if len(self._periods) > 2:
            self._job.keep(TIMELINE, self._encoded)
        if len(self._periods) >= max(min(_MOST_PERIODS, _MOST_CELLS // self._size), _LEAST_PERIODS):
            periods, self._periods, self._span = self._periods, [], self._span * 2
            for (_, cells), (end, later) in zip(periods[::2], periods[1::2], strict=False):
                for rank, cell in later.items():
                    _add(cells, rank, cell)
                self._periods.append((end, cells))
            self._periods += periods[2 * len(self._periods) :]

    def timeline(self) -> Timeline:
        ranks, cells = range(self._size), [its for _, its in self._periods]
        lines = sorted(self._lines, key=lambda line: -sum(self._lines[line]))
        numbers: dict[_Line | None, int] = {line: number for number, line in enumerate(lines)}

        def series(value: Callable[[_Cell], float | None]) -> Series:
            return [[value(its[rank]) if rank in its else None for its in cells] for rank in ranks]

        def share(part: float, whole: float, digits: int = 2) -> float | None:
            return round(part / whole, digits) if whole else None

        return Timeline(
            format=TIMELINE_FORMAT,
            attempts=[
                {"began": round(began, 2), "ended": round(ended, 2)} for began, ended in self._attempts
            ],
            times=[round(end, 2) for end, _ in self._periods],
            step=series(lambda cell: cell.step or None),
            step_seconds=series(lambda cell: share(cell.step_seconds, cell.timed, 6)),
            waiting=series(lambda cell: share(cell.waiting, cell.seconds)),
            loading=series(lambda cell: share(cell.loading, cell.seconds)),
            cpu=series(lambda cell: share(cell.cpu_seconds, cell.metered)),
            memory=series(lambda cell: cell.memory),
            gpu_memory=series(lambda cell: cell.gpu_memory),
            line=[
                [numbers.get(its[rank].line[1]) if rank in its else None for its in cells] for rank in ranks
            ],
            lines=list(map(self._hot_line, lines)),
        )

    def _encoded(self) -> bytes:
        return json.dumps(self.timeline(), separators=(",", ":")).encode()

    def _count(self, line: _Line, rank: int, seconds: float) -> None:
        if line not in self._lines:
            if len(self._lines) >= _MOST_LINES:
                for cold in sorted(self._lines, key=lambda its: sum(self._lines[its]))[: _MOST_LINES // 4]:
                    del self._lines[cold]
            self._lines[line] = array("d")
        its = self._lines[line]
        its.frombytes(bytes(its.itemsize * (self._size - len(its))))
        its[rank] += seconds

    def _hot_line(self, line: _Line) -> HotLine:
        its = self._lines[line]
        most = max(its)
        return HotLine(
            where=line[0],
            source=self._source(line[0]),
            doing=line[1],
            seconds=round(sum(its), 2),
            rank=its.index(most),
            most=round(most, 2),
        )

    def _source(self, where: str) -> str:
        """Quotes the line, unless its file is not here or has been edited since."""
        file, _, number = where.rpartition(":")
        with suppress(OSError, ValueError):
            path = os.path.join(self._folder, file)
            if file.endswith(".py") and os.stat(path).st_mtime < self._began:
                linecache.checkcache(path)
                return linecache.getline(path, int(number)).strip()[:200]
        return ""


def _add(cells: dict[int, _Cell], rank: int, cell: _Cell) -> None:
    cells[rank] = cells[rank].joined(cell) if rank in cells else cell
