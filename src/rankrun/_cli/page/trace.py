"""Writes a job's course as Chrome trace JSON, which Perfetto opens. Its times are whole microseconds."""

import json
from collections.abc import Iterator
from typing import Any

from rankrun._cli.page.course import Course, PlacedAttempt, verb
from rankrun._cli.plain import plain
from rankrun._model.report import Finding
from rankrun._model.stack_groups import rank_set

_Event = dict[str, Any]
# The job is process 1, and the ranks follow, since Perfetto keeps 0 for the kernel's idle task.
_JOB, _FIRST_RANK = 1, 2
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


def trace(course: Course) -> str:
    events = [*_of_job(course), *(event for rank in course.ranks for event in _of_rank(course, rank))]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    return f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'


def _of_job(course: Course) -> Iterator[_Event]:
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


def _time_of(course: Course, finding: Finding) -> float:
    """Gives the end of the period in which its step first ended. One that has no step is of the whole job."""
    steps = zip(course.times, course.row("step", min(finding.ranks, default=0)), strict=True)
    later = (time for time, count in steps if finding.step is not None and (count or 0) > finding.step)
    return next(later, course.end)


def _of_rank(course: Course, rank: int) -> Iterator[_Event]:
    pid = _FIRST_RANK + rank
    yield from _names(pid, f"rank {rank} on {course.hosts[rank]}")
    for one in course.attempts:
        yield from _of_run(course, one, rank) if rank in one.runs else ()
    for series, (name, unit, factor) in _COUNTERS.items():
        before = None
        for (start, end), value in zip(course.periods, course.row(series, rank), strict=True):
            if value is not None and value != before:
                when = _micro(end if series == "step" else start)
                yield {
                    "ph": "C",
                    "pid": pid,
                    "name": name,
                    "ts": when,
                    "args": {unit: round(value * factor, 3)},
                }
                before = value


def _of_run(course: Course, attempt: PlacedAttempt, rank: int) -> Iterator[_Event]:
    """Yields the rank's part in the attempt, and nested in that the lines where it mostly was."""
    pid, run, row = _FIRST_RANK + rank, attempt.runs[rank], course.row("line", rank)
    yield _slice(
        pid, "attempt", f"attempt {attempt.number}", run.began, run.ended, ending=run.how, fate=run.fate
    )
    stays: list[tuple[float | None, float, float]] = []
    for index, start, end in course.pieces([(run.began, run.ended)]):
        stays.append((row[index], stays.pop()[1] if stays and stays[-1][0] == row[index] else start, end))
    for place, start, end in stays:
        if line := course.line_at(place):
            yield _slice(pid, "line", line["where"], start, end, source=line["source"], doing=line["doing"])


def _names(pid: int, process: str) -> Iterator[_Event]:
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": plain(process)}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
    yield {"ph": "M", "pid": pid, "tid": pid, "name": "thread_name", "args": {"name": "attempts"}}


def _slice(pid: int, kind: str, name: str, began: float, ended: float, **facts: object) -> _Event:
    return _event("X", pid, kind, name, began, facts) | {"dur": _micro(ended) - _micro(began)}


def _instants(kind: str, name: str, seconds: float, facts: dict[str, Any]) -> Iterator[_Event]:
    ranks = facts["ranks"] if len(facts["ranks"]) <= _MOST_MARKED else []
    for pid in (_JOB, *(_FIRST_RANK + rank for rank in ranks)):
        yield _event("i", pid, kind, name, seconds, facts | {"ranks": rank_set(facts["ranks"])}) | {"s": "p"}


def _event(phase: str, pid: int, kind: str, name: str, seconds: float, facts: dict[str, Any]) -> _Event:
    args = {key: plain(str(value), keep="\n") for key, value in facts.items() if value is not None}
    return {
        "ph": phase,
        "pid": pid,
        "tid": pid,
        "cat": kind,
        "name": plain(name),
        "ts": _micro(seconds),
        "args": args,
    }


def _micro(seconds: float) -> int:
    return round(seconds * 1e6)
