"""Joins a job's report and timeline: when each attempt and rank ran, how it ended, and what was sampled."""

import signal
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any, NamedTuple

from rankrun._model.report import AttemptReport, Cause, RankReport, failure_verb, report_from
from rankrun._model.stack_groups import name_ranks
from rankrun._model.timeline import HotLine

Row = list[float | None]
_FEW = 16  # ranks, as of one node. A cause or a finding of more singles none of them out
_MOST_NOTABLE = 6
_STANDS_OUT = 0.15  # a rank waits this much less than is usual, as a share of its time


class RankRun(NamedTuple):
    """One rank in one attempt."""

    began: float
    ended: float
    fate: str  # cause, finished or stopped
    how: str  # such as "exit code 1"


class PlacedAttempt(NamedTuple):
    number: int  # from 1, as the console counts
    report: AttemptReport
    began: float
    ended: float
    runs: dict[int, RankRun]


class JobCourse:
    def __init__(self, name: str, stored: dict[str, Any], timeline: dict[str, Any] | None) -> None:
        self.name, self.report, self.text = name, report_from(stored), str(stored.get("text") or "")
        self.job = self.report.job
        self._timeline = timeline or {}
        self.times: list[float] = self._timeline.get("times") or []
        self.periods = list(zip([0.0, *self.times], self.times, strict=False))
        self.lines: list[HotLine] = self._timeline.get("lines") or []
        self.attempts = self._placed(self._timeline.get("attempts") or [])
        self.hosts = {rank.rank: rank.host for one in self.attempts for rank in one.report.ranks}
        self.ranks = sorted(self.hosts)
        self.end = max([self.attempts[-1].ended, *self.times[-1:], 0.001])
        self.seconds = (self.job.seconds if self.job else None) or self.end
        means = ((rank, self.mean(self.row("waiting", rank))) for rank in self.ranks)
        self.waited = {rank: share for rank, share in means if share is not None}

    def row(self, series: str, rank: int) -> Row:
        """Gives a value or None for every period."""
        rows = self._timeline.get(series) or []
        row: Row = (rows[rank] if rank < len(rows) else None) or []
        return row[: len(self.times)] + [None] * (len(self.times) - len(row))

    def columns(self, series: str, ranks: Iterable[int]) -> list[list[float]]:
        """Gives these ranks' known values, for every period."""
        rows = [self.row(series, rank) for rank in ranks]
        return [[value for value in column if value is not None] for column in zip(*rows, strict=True)]

    def mean(self, row: Row) -> float | None:
        known = [
            (end - start, value)
            for (start, end), value in zip(self.periods, row, strict=True)
            if value is not None
        ]
        total = sum(length for length, _ in known)
        return sum(length * value for length, value in known) / total if total else None

    def line_at(self, index: float | None) -> HotLine | None:
        return self.lines[int(index)] if index is not None and 0 <= index < len(self.lines) else None

    def extra_line(self, rank: int) -> HotLine | None:
        """Finds where a rank spent the most time beyond the mean of all, waits aside."""
        own = [line for line in self.lines if line["rank"] == rank and line["doing"] != "waiting"]
        return max(own, key=lambda line: line["most"] - line["seconds"] / len(self.ranks), default=None)

    def awaited(self) -> list[int]:
        """Lists the few ranks that waited much less than most, least first: the others waited for them."""
        usual = median(self.waited.values()) if self.waited else 0.0
        least = sorted(self.waited, key=self.waited.__getitem__)[:_FEW]
        return [rank for rank in least if self.waited[rank] <= usual - _STANDS_OUT]

    def notable(self) -> list[list[int]]:
        """Lists the ranks or small groups that deserve a lane or a curve, the most deserving first."""
        causes = [cause.ranks for one in reversed(self.attempts) for cause in one.report.causes]
        groups: list[list[int]] = []
        for ranks in [*causes[:1], *(one.ranks for one in self.report.findings), self.awaited(), *causes[1:]]:
            new = [rank for rank in ranks if rank in self.hosts and not any(rank in one for one in groups)]
            if new and len(ranks) <= min(_FEW, len(self.ranks) // 2) and len(groups) < _MOST_NOTABLE:
                groups.append(new)
        return groups

    def pieces(self, spans: list[tuple[float, float]]) -> Iterator[tuple[int, float, float]]:
        """Yields each period's index, and the part of it that lies in one of the spans."""
        for began, ended in spans:
            for index, (start, end) in enumerate(self.periods):
                if min(end, ended) > max(start, began):
                    yield index, max(start, began), min(end, ended)

    def _placed(self, timed: list[dict[str, float]]) -> list[PlacedAttempt]:
        """Attempts without times follow each other, within the time before the first that has them."""
        last = AttemptReport(self.report.status, self.report.causes, self.report.ranks)
        reports = [*self.report.attempts, last]
        lengths = [max((rank.seconds or 0 for rank in one.ranks), default=0.0) for one in reports]
        known = [(one["began"], one["ended"]) for one in timed[-len(reports) :]]
        untimed = lengths[: len(reports) - len(known)]
        scale = known[0][0] / sum(untimed) if known and sum(untimed) else 1.0
        spans, now = [], 0.0
        for length in untimed:
            spans.append((now, now := now + length * scale))
        placed: list[PlacedAttempt] = []
        for report, length, (began, ended) in zip(reports, lengths, [*spans, *known], strict=True):
            # The ranks start together, after the libraries' import, and the last of them ends the attempt.
            start = max(began, ended - length)
            blamed = {rank for cause in report.causes for rank in cause.ranks}
            runs = {
                rank.rank: RankRun(
                    start,
                    ended if rank.seconds is None else min(ended, start + rank.seconds),
                    "cause" if rank.rank in blamed else "finished" if rank.exit_code == 0 else "stopped",
                    _how(rank),
                )
                for rank in report.ranks
            }
            placed.append(PlacedAttempt(len(placed) + 1, report, began, ended, runs))
        return placed


def verb(status: str) -> str:
    return "succeeded" if status == "ok" else failure_verb(status)


def who(cause: Cause) -> str:
    """Names its ranks, and the host if there is only one rank."""
    if len(cause.ranks) > 1:
        return name_ranks(cause.ranks)
    return f"{name_ranks(cause.ranks)} on {cause.host}" if cause.ranks else cause.host


def _how(rank: RankReport) -> str:
    if rank.signal:
        return next((one.name for one in signal.Signals if one == rank.signal), f"signal {rank.signal}")
    if rank.exit_code is None:
        return "never started" if rank.pid is None else "lost"
    return f"exit code {rank.exit_code}"
