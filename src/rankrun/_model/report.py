"""How a job ended. report.json holds the same fields."""

from dataclasses import dataclass
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Cause:
    """One reason for a failure, with all the ranks that share it."""

    ranks: list[int]
    host: str
    """That of the first rank."""
    message: str
    traceback: str
    kind: str
    """exception, exit, signal, left_early, hang, deadlock, node_lost, start, output or unknown."""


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
class Report:
    """The end of a job. `causes` and `ranks` are those of its last attempt."""

    format: int
    status: str
    """ok, failed, timeout, deadlock, interrupted or error."""
    exit_code: int
    causes: list[Cause]
    ranks: list[RankReport]
    attempts: list[AttemptReport]
    """The attempts before the last."""


def report_from(data: dict[str, Any]) -> Report:
    """Rebuilds a report from what json reads of it."""

    def lists(entry: dict[str, Any]) -> tuple[list[Cause], list[RankReport]]:
        return [Cause(**cause) for cause in entry["causes"]], [RankReport(**rank) for rank in entry["ranks"]]

    attempts = [AttemptReport(attempt["status"], *lists(attempt)) for attempt in data["attempts"]]
    return Report(data["format"], data["status"], int(data["exit_code"]), *lists(data), attempts)


class JobFailed(RuntimeError):
    """A job did not succeed. Its text is the failure report, and `__cause__` the rank's own exception."""

    def __init__(self, report: Report, text: str) -> None:
        super().__init__(report, text)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[1])
