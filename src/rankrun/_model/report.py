"""How a job ended. report.json holds the same fields."""

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

FORMAT = 1
_VERBS = {"timeout": "timed out", "deadlock": "deadlocked", "interrupted": "was interrupted"}
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Cause:
    """One reason for a failure, with all the ranks that share it."""

    ranks: list[int]
    host: str
    """That of the first rank."""
    message: str
    traceback: str
    kind: str
    """exception, exit, signal, left_early, hang, deadlock, mismatch, node_lost, start, output, unfired or
    unknown."""


@dataclass(frozen=True)
class RankReport:
    rank: int
    local_rank: int
    host: str
    pid: int | None
    exit_code: int | None
    """None for a rank that a signal ended, that never started, or whose node was lost."""
    signal: int | None
    seconds: float | None
    log: str | None


@dataclass(frozen=True)
class AttemptReport:
    status: str
    causes: list[Cause]
    ranks: list[RankReport]


@dataclass(frozen=True)
class WarmStart:
    """What the ranks saw of their start."""

    preloaded: list[str]
    """The top-level packages, and torch._dynamo, that all ranks found loaded."""
    why: str
    """What they imported themselves, and the line to change, or why they started cold. Else empty."""


@dataclass(frozen=True)
class Finding:
    """What slows the job or makes its training wrong, or an injected fault. It changes no status."""

    kind: str
    """straggler, input_bound, memory_growth, replicas_differ, same_data, same_order, non_finite or
    injected."""
    ranks: list[int]
    message: str
    where: str | None = None
    """As file:line."""
    step: int | None = None
    """Counted from 0, in its attempt."""


@dataclass(frozen=True)
class JobRecord:
    """What ran, where and when. It has no variable's value. None stands for what is not known."""

    id: str
    command: str
    """As a shell would quote it."""
    folder: str
    """The working folder."""
    started: float
    """In seconds since 1970."""
    seconds: float | None = None
    commit: str | None = None
    """That of the working folder's git repository, as the job began or was submitted."""
    dirty: bool | None = None
    """Whether a tracked file differed from that commit."""
    python: str | None = None
    """The ranks' version, as is that of torch."""
    torch: str | None = None
    rankrun: str | None = None


@dataclass(frozen=True)
class Report:
    """The end of a job. `causes`, `ranks` and `start` are those of its last attempt."""

    format: int
    status: str
    """ok, failed, timeout, deadlock, interrupted or error."""
    exit_code: int
    causes: list[Cause]
    ranks: list[RankReport]
    attempts: list[AttemptReport]
    """The attempts before the last."""
    start: WarmStart | None = None
    """None where it is not known."""
    findings: list[Finding] = field(default_factory=list)
    """Those of all attempts."""
    job: JobRecord | None = None
    """None where it is not known."""


def report_json(report: Report, text: str) -> str:
    """Gives the one line that report.json has."""
    return json.dumps(vars(report) | {"text": text}, default=vars)


def failure_verb(status: str) -> str:
    """Says what a job or an attempt did that has not succeeded."""
    return _VERBS.get(status, "failed")


def report_from(data: dict[str, Any]) -> Report:
    """Rebuilds a report from what json reads of it. Fields that a later version has added are left out."""

    def made(kind: type[_Part], entry: dict[str, Any]) -> _Part:
        known = kind.__annotations__
        return kind(**{name: value for name, value in entry.items() if name in known})

    def lists(entry: dict[str, Any]) -> tuple[list[Cause], list[RankReport]]:
        return [made(Cause, one) for one in entry["causes"]], [
            made(RankReport, one) for one in entry["ranks"]
        ]

    attempts = [AttemptReport(attempt["status"], *lists(attempt)) for attempt in data["attempts"]]
    start = made(WarmStart, data["start"]) if data.get("start") else None
    findings = [made(Finding, one) for one in data.get("findings") or ()]
    ending = data["format"], data["status"], int(data["exit_code"])
    job = made(JobRecord, data["job"]) if data.get("job") else None
    return Report(*ending, *lists(data), attempts, start, findings, job)


class JobFailed(RuntimeError):
    """A job did not succeed. Its text is the failure report, and `__cause__` the rank's own exception."""

    def __init__(self, report: Report, text: str) -> None:
        super().__init__(report, text)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[1])
