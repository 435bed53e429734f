"""Draws each measure over time: the median rank, the range of all, and the few that stand out."""

import math
from collections.abc import Iterator
from itertools import groupby
from statistics import median
from typing import NamedTuple

from rankrun._cli.page.axes import WIDE, Units, drawing, share, tick_step, time_axis, unit_for
from rankrun._cli.page.course import JobCourse, Row
from rankrun._cli.page.markup import Markup, key, section, tag

_HIGH = 400
_CURVES = 3  # as many as stay apart by colour and by dash
_BYTES: Units = ((1e6, "MB"), (1e9, "GB"))
_MUCH_MORE = 1.2  # times the usual peak


class _Measure(NamedTuple):
    series: str
    title: str
    units: Units


_MEASURES = (
    _Measure("step_seconds", "Step time", ((1e-3, "ms"), (1, "s"))),
    _Measure("waiting", "Waiting for other ranks", ((0.01, "% of the time"),)),
    _Measure("memory", "Memory", _BYTES),
    _Measure("gpu_memory", "GPU memory in tensors", _BYTES),
    _Measure("cpu", "CPU", ((1, "cores"),)),
)


def charts(course: JobCourse) -> Markup | None:
    if not course.times or not course.ranks:
        return None
    ranks = list(dict.fromkeys([*(group[0] for group in course.notable()), *_hungriest(course)]))[:_CURVES]
    figures = {measure.series: _chart(course, measure, ranks) for measure in _MEASURES}
    if not any(figures.values()):
        return None
    legend = [key("curve.median", "median rank"), key("range", "lowest to highest rank")] * (
        len(course.ranks) > 1
    )
    legend += [key(f"curve.c{index}", f"rank {rank}") for index, rank in enumerate(ranks)]
    legend += [key("restart", "restart")] * bool(course.report.attempts)
    note = "" if figures["step_seconds"] else "There are no step times, since no rank was seen to take steps."
    title = "Step time and memory" if figures["step_seconds"] else "Memory and CPU"
    return section(title, note, tag("div.legend", legend), tag("div.charts", figures.values()))


def _hungriest(course: JobCourse) -> Iterator[int]:
    for series in ("gpu_memory", "memory"):
        peaks = {rank: max(filter(None, course.row(series, rank)), default=0) for rank in course.ranks}
        if peaks[rank := max(peaks, key=peaks.__getitem__)] > _MUCH_MORE * median(peaks.values()):
            yield rank


def _chart(course: JobCourse, measure: _Measure, ranks: list[int]) -> Markup | None:
    columns = course.columns(measure.series, course.ranks)
    highs = [max(known, default=None) for known in columns]
    if not (known := sorted(filter(None, highs))):
        return None
    most, remark = 1 if measure.series == "waiting" else known[-1], ""
    # A first step that compiles, or one that saves, would flatten all the others.
    if measure.series == "step_seconds" and most > 4 * (usual := known[len(known) * 9 // 10 - 1]):
        most = 2 * usual
    size, unit = unit_for(most, measure.units)
    step = tick_step(most / size, 5)
    count = math.ceil(most / size / step - 0.001)
    top = step * count * size
    if known[-1] > top * 1.01:
        remark = f"; cut off, up to {known[-1] / size:,.0f}"
    spans = [(run.began, one.ended) for one in course.attempts for run in list(one.runs.values())[:1]]
    by_attempt = [list(course.pieces([span])) for span in spans]

    def points(row: Row) -> Iterator[list[str]]:
        """Gives the points of each unbroken run of values. A restart breaks one too."""
        for pieces in by_attempt:
            if measure.series == "step_seconds":  # a step may be longer than a period
                pieces = [piece for piece in pieces if row[piece[0]] is not None]
            for is_known, found in groupby(pieces, lambda piece: row[piece[0]] is not None):
                run = [(start, end, row[index] or 0) for index, start, end in found]
                middles = [((start + end) / 2, value) for start, end, value in run]
                whole = [run[0][::2], *middles, run[-1][1:]]  # so that a single period is a line too
                if is_known:
                    yield [
                        f"{WIDE * x / course.end:.1f} {_HIGH * (1 - min(y / top, 1)):.0f}" for x, y in whole
                    ]

    def curve(kind: str, row: Row) -> Markup:
        return tag(f"path.curve.{kind}", d="".join(f"M{' '.join(run)}" for run in points(row)))

    edges = zip(points(highs), points([min(known, default=None) for known in columns]), strict=True)
    restarts = (WIDE * one.began / course.end for one in course.attempts[1:])
    plot = drawing(
        _HIGH,
        tag("path.grid", d="".join(f"M0 {_HIGH * index / count:.0f}H{WIDE}" for index in range(count))),
        tag("path.restart", d="".join(f"M{x:.1f} 0V{_HIGH}" for x in restarts)),
        tag("path.range", d="".join(f"M{' '.join([*upper, *lower[::-1]])}z" for upper, lower in edges)),
        curve("median", [median(known) if known else None for known in columns]),
        *(curve(f"c{index}", course.row(measure.series, rank)) for index, rank in enumerate(ranks)),
        label=f"{measure.title} over time",
    )
    ticks = [
        tag("span", f"{index * step:g}", style=f"bottom:{share(index, count)}") for index in range(count + 1)
    ]
    return tag(
        "figure",
        tag("figcaption", measure.title, tag("small", f" ({unit}{remark})")),
        tag("div.plot", tag("div.yaxis", ticks), plot),
        time_axis(course.end, 8),
        id=measure.series,
    )
