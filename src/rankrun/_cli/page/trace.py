"""Writes a job's course as Chrome trace JSON, which Perfetto opens. Its times are whole microseconds."""

import json
from collections.abc import Iterator
from typing import Any

from rankrun._cli.page.course import JobCourse, PlacedAttempt, RankRun, verb
from rankrun._cli.plain import plain
from rankrun._model.report import Finding
from rankrun._model.stack_groups import rank_set

_Event = dict[str, Any]
# A rank's number is its pid, which Perfetto prints beside the name. No thread may have the id 0.
_JOB, _FIRST_THREAD = 1_000_000, 2_000_000
# For each series: the counter's name, its unit, which Perfetto appends, and how many of that make 1.
_COUNTERS = {
    "step": ("steps", "ended", 1),
    "step_seconds": ("step time", "(ms)", 1e3),
    "waiting": ("waiting", "(%)", 100),
    "loading": ("in a DataLoader", "(%)", 100),
    "cpu": ("CPU", "(cores)", 1),
    "memory": ("memory", "(MB)", 1e-6),
    "gpu_memory": ("GPU memory", "(MB)", 1e-6),
}
_MOST_MARKED = 8  # ranks of one cause or finding. With more, only the job's track has it


def trace(course: JobCourse) -> str:
    events = [*_of_job(course), *(event for rank in course.ranks for event in _of_rank(course, rank))]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'


def _of_job(course: JobCourse) -> Iterator[_Event]:
    yield from _names(_JOB, f"job {course.name}")
    for one in course.attempts:
        name = f"attempt {one.number} {verb(one.report.status)}"
        yield _slice(_JOB, "attempt", name, one.began, one.ended, status=one.report.status)
        for cause in one.report.causes:
            ends = [one.runs[rank].ended for rank in cause.ranks if rank in one.runs]
            name = cause.message.partition("\n")[0]
            yield from _instants("cause", name, min(ends, default=one.ended), vars(cause))
    for finding in course.report.findings:
        yield from _instants("finding", finding.kind, _time_of(course, finding), vars(finding))


def _time_of(course: JobCourse, finding: Finding) -> float:
    """Gives the end of the period in which its step first ended. One that has no step is of the whole job."""
    steps = zip(course.times, course.row("step", min(finding.ranks, default=0)), strict=True)
    later = (time for time, count in steps if finding.step is not None and (count or 0) > finding.step)
    return next(later, course.end)


def _of_rank(course: JobCourse, rank: int) -> Iterator[_Event]:
    yield from _names(rank, f"rank {rank} on {course.hosts[rank]}")
    for one in course.attempts:
        if rank in one.runs:
            yield from _of_run(course, one, rank)
            yield from _counters(course, one.runs[rank], rank)


def _counters(course: JobCourse, run: RankRun, rank: int) -> Iterator[_Event]:
    """Yields each change. Perfetto keeps a counter's last value, so each falls to 0 as the rank ends."""
    pieces = list(course.pieces([(run.began, run.ended)]))
    for series, (name, unit, factor) in _COUNTERS.items():
        row, before = course.row(series, rank), None
        values = [(start, row[index]) for index, start, _ in pieces if row[index] is not None]
        for when, value in [*values, (run.ended, 0)] if values else ():
            if value != before:
                args, before = {unit: round((value or 0) * factor, 3)}, value
                yield {"ph": "C", "pid": rank, "name": name, "ts": _micro(when), "args": args}


def _of_run(course: JobCourse, attempt: PlacedAttempt, rank: int) -> Iterator[_Event]:
    """Yields the rank's part in the attempt, and nested in that the lines where it mostly was."""
    run, row = attempt.runs[rank], course.row("line", rank)
    yield _slice(
        rank, "attempt", f"attempt {attempt.number}", run.began, run.ended, ending=run.how, fate=run.fate
    )
    stays: list[tuple[float | None, float, float]] = []
    for index, start, end in course.pieces([(run.began, run.ended)]):
        stays.append((row[index], stays.pop()[1] if stays and stays[-1][0] == row[index] else start, end))
    for place, start, end in stays:
        if line := course.line_at(place):
            yield _slice(rank, "line", line["where"], start, end, source=line["source"], doing=line["doing"])


def _names(pid: int, process: str) -> Iterator[_Event]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plain(process)}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
    yield {
        "ph": "M",
        "pid": pid,
        "tid": _FIRST_THREAD + pid,
        "name": "thread_name",
        "args": {"name": "attempts"},
    }


def _slice(pid: int, kind: str, name: str, began: float, ended: float, **facts: object) -> _Event:
    return _event("X", pid, kind, name, began, facts) | {"dur": _micro(ended) - _micro(began)}


def _instants(kind: str, name: str, seconds: float, facts: dict[str, Any]) -> Iterator[_Event]:
    ranks = facts["ranks"] if len(facts["ranks"]) <= _MOST_MARKED else []
    for pid in (_JOB, *ranks):
        yield _event("i", pid, kind, name, seconds, facts | {"ranks": rank_set(facts["ranks"])}) | {"s": "p"}


def _event(phase: str, pid: int, kind: str, name: str, seconds: float, facts: dict[str, Any]) -> _Event:
    args = {key: plain(str(value), keep="\n") for key, value in facts.items() if value is not None}
    return {
        "ph": phase,
        "pid": pid,
        "tid": _FIRST_THREAD + pid,
        "cat": kind,
        "name": plain(name),
        "ts": _micro(seconds),
        "args": args,
    }


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
