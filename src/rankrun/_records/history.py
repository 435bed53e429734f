"""Keeps a file for each job in the state folder, since a --log-dir may be reused or deleted.

Its lines are added as the job goes, so that `rankrun ps -a` need read only the short ones:

    1   what began. A job whose rankrun was killed has no more
    2   how it ended
    3   its whole report, if the log folder is the user's
"""

import contextlib
import json
import os
from functools import lru_cache
from typing import Any, NamedTuple

from rankrun._base.text import shorten
from rankrun._model.report import JobRecord, Report
from rankrun._model.stack_groups import name_ranks
from rankrun._records.ledger import names_in
from rankrun._records.run_id import RUN_ID
from rankrun._records.state import state_folder

_LONGEST_CAUSE = 200


class PastJob(NamedTuple):
    job: dict[str, Any]  # the fields of a JobRecord
    batch: str = ""  # Slurm's name for it, such as 123 or 123_4, if it was submitted
    ending: dict[str, Any] | None = None  # see `ending_of`


def ending_of(report: Report) -> dict[str, Any]:
    """Sums a report up, as `ps --json` shows it."""
    cause = None
    for first in report.causes[:1]:
        who = name_ranks(first.ranks) if first.ranks else first.host
        cause = shorten(f"{who}: {first.message}".partition("\n")[0], _LONGEST_CAUSE)
    seconds = report.job.seconds if report.job else None
    if not report.job:  # an older report has only its ranks' times
        attempts = [*(attempt.ranks for attempt in report.attempts), report.ranks]
        seconds = round(sum(max([0, *(rank.seconds or 0 for rank in ranks)]) for ranks in attempts), 1)
    findings = list(map(vars, report.findings))
    ending = {"status": report.status, "exit_code": report.exit_code, "cause": cause}
    return ending | {"findings": findings, "seconds": seconds}


def begin(job: JobRecord, batch: str = "") -> None:
    _write(job.id, os.O_CREAT | os.O_TRUNC, [json.dumps([vars(job), batch])])


def end(id: str, report: Report, whole: str | None) -> None:
    _write(id, os.O_APPEND, [json.dumps(ending_of(report)), *filter(None, [whole])])


def past_job(id: str) -> PastJob | None:
    match _read(id, 2):
        case [[dict() as job, str() as batch], ending]:
            return PastJob(job, batch, ending if isinstance(ending, dict) else None)
    return None


def batch_runs() -> dict[str, str]:
    """Gives, by the name of each submitted job or task, the id of the last rankrun that ran it."""
    folder = state_folder("history")
    return _batch_runs(folder, os.stat(folder).st_mtime_ns)


@lru_cache(1)  # `ps -a` asks for each submitted job
def _batch_runs(folder: str, changed: int) -> dict[str, str]:
    ids = filter(RUN_ID.fullmatch, names_in(folder))
    return {past.batch: id for id in ids if (past := past_job(id)) and past.batch}


def whole_report(id: str) -> Any:
    return _read(id, 3)[2]


def _write(id: str, flags: int, lines: list[str]) -> None:
    with contextlib.suppress(OSError):  # the job matters more
        fd = os.open(os.path.join(state_folder("history"), id), os.O_WRONLY | flags, 0o600)
        with open(fd, "w", encoding="ascii") as file:
            file.writelines(f"{line}\n" for line in lines)


def _read(id: str, count: int) -> list[Any]:
    """Returns the first lines, with None for each that is missing or cut short."""
    lines: list[Any] = [None] * count
    with (
        contextlib.suppress(OSError, ValueError),
        open(os.path.join(state_folder("history"), id), "rb") as file,
    ):
        for index in range(count):
            lines[index] = json.loads(file.readline())
    return lines
