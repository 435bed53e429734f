"""Finds what a job that has ended left behind: its report and its timeline."""

import json
import os
from typing import Any, NamedTuple, cast

from rankrun._base.errors import UsageError
from rankrun._cli.live import batch, finding
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.submit.folder import of_task, tasks_with_output
from rankrun._model.report import report_from
from rankrun._model.timeline import TIMELINE, Timeline
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records import history
from rankrun._records.detached import find_detached
from rankrun._records.ledger import REPORT, ledgers_in, report_of

Stored = dict[str, Any]  # what json reads of a report.json


class StoredJob(NamedTuple):
    """Is a job, or one task of an array."""

    name: str
    report: Stored | None
    lack: str = ""  # why there is no report, as a clause that follows "job NAME"
    timeline_path: str | None = None
    task: str = ""  # set where a whole array was asked for
    folder: str = ""  # where its logs are now

    def timeline(self) -> Timeline | None:
        found = _json_in(self.timeline_path)
        return cast(Timeline, found) if isinstance(found, dict) else None


def of_job(given: str | None) -> list[StoredJob]:
    """Returns the job that a word or path means, else the last, or an array's tasks. Raises UsageError."""
    if given and finding.is_path(given):
        return _at_path(given)
    job = finding.settled(finding.named(given) if given else finding.last())
    return [_of(task)._replace(task=task.task) for task in batch.tasks_of(job)] or [_of(job)]


def stored_report(job: FoundJob) -> Stored | None:
    """Looks in the job's folder, and then for the copy that outlasts a --log-dir."""
    paths = [report_of(folder := job.folder(), job.id)]
    if detached := find_detached(job.id):
        paths.insert(0, detached.path(REPORT))
    elif not (history.past_job(job.id) or job.ledger() or _is_claimed(plain := os.path.join(folder, REPORT))):
        paths.append(plain)  # of a job that kept no ledger
    if report := next(filter(None, map(_report_in, paths)), None):
        return report
    if job.is_batch and job.ledger():
        return None  # its last run was killed
    return _checked(history.whole_report(history.batch_runs().get(job.name, "") if job.is_batch else job.id))


def _is_claimed(path: str) -> bool:
    """Tells whether the report is that of a job with a ledger."""
    return any(ledger.file(REPORT) == path for ledger in ledgers_in(os.path.dirname(path)))


def _of(job: FoundJob) -> StoredJob:
    if isinstance(report := _final_report(job), str):
        return StoredJob(job.name, None, report)
    return StoredJob(
        job.name, report, timeline_path=(own := job.ledger()) and own.file(TIMELINE), folder=job.folder()
    )


def _final_report(job: FoundJob) -> Stored | str:
    """Returns the report, or a clause on why there is none."""
    if job.is_batch:
        state = batch.state_of(job)
        own = job.ledger()
        # A run that has closed its ledger has ended, though Slurm takes a moment to notice.
        if state and not (own and own.closed and state in ("running", "completing")):
            return f"has not ended. Its state in Slurm is {state}."
        return stored_report(job) or f"has ended with no report. {batch.last_sign(job)}".rstrip()
    if job.entry and job.entry.kind in RANKRUNS:
        return f"has not ended. `rankrun logs -f {job.id}` follows it."
    if job.running_on():
        return f"has no report yet: it {job.whereabouts()}"
    if report := stored_report(job):
        return report
    folder = os.path.realpath(job.folder())
    if was_killed(job):
        advice = f"`rankrun logs {job.id}` shows what it printed."
        return f"has left no report in {folder}. Was its rankrun killed? {advice}"
    return f"has no report in {folder} any more. Was that folder deleted, or used again?"


def was_killed(job: FoundJob) -> bool:
    """Tells whether a job that runs no more never came to its end."""
    if detached := find_detached(job.id):
        return detached.status() is None
    if own := job.ledger():
        return not own.closed
    return bool((past := history.past_job(job.id)) and not past.ending)


def _at_path(path: str) -> list[StoredJob]:
    if not os.path.isdir(path):
        open(path, "rb").close()  # the system's own words for a file that is missing or private
        if not (report := _report_in(path)):
            raise UsageError(f"{path} is not a report of rankrun's. Give a report.json, or its folder.")
        beside = os.path.join(os.path.dirname(path), TIMELINE) if os.path.basename(path) == REPORT else None
        return [
            StoredJob(
                _name(report, path), report, timeline_path=beside, folder=os.path.dirname(path) or os.curdir
            )
        ]
    tasks = [task for task in tasks_with_output(path) if task]
    return [_in_folder(of_task(path, task))._replace(task=task) for task in tasks] or [_in_folder(path)]


def _in_folder(folder: str) -> StoredJob:
    """Takes the folder's last job. A copy may lack the ledger, which is hidden, or have an earlier one."""
    own = max(ledgers_in(folder), default=None)
    path, timeline = (own.file(role) if own else os.path.join(folder, role) for role in (REPORT, TIMELINE))
    if report := _report_in(path):
        return StoredJob(_name(report, folder), report, timeline_path=timeline, folder=folder)
    why = " Does it still run, or was its rankrun killed?" if own and not own.closed else ""
    return StoredJob(f"in {folder}", None, f"has no {REPORT} that can be read.{why}")


def _name(report: Stored, path: str) -> str:
    return str((report.get("job") or {}).get("id") or f"in {path}")


def _report_in(path: str | None) -> Stored | None:
    return _checked(_json_in(path))


def _checked(found: Stored) -> Stored | None:
    try:
        report_from(found)
    except (TypeError, KeyError, ValueError, AttributeError):
        return None
    return found


def _json_in(path: str | None) -> Any:
    try:
        with open(path or "", "rb") as file:
            return json.load(file)
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
