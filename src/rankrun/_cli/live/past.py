"""Describes for `rankrun ps` the jobs that have ended, or whose rankrun is out of reach."""

import contextlib
import os
import time
from collections.abc import Collection
from typing import Any

from rankrun._base.text import columns, duration, shorten
from rankrun._cli.live import batch, finding, stored
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import WIDTH
from rankrun._cli.submit.commands import ENDS
from rankrun._cli.submit.folder import order, tasks_with_output
from rankrun._model.report import report_from
from rankrun._records import history, tail
from rankrun._records.detached import find_detached

Listed = dict[str, Any]  # a job as `ps --json` shows it

_UNKNOWN: Listed = {"status": None, "exit_code": None, "cause": None, "findings": [], "seconds": None}
_CAUSE_WIDTH = 60
_OVER = ENDS.lower().split()


def all_but(running: Collection[str], *, with_folders: bool) -> list[Listed]:
    """Describes every other job that is kept. A submitted one counts once, under Slurm's id.

    Without `with_folders`, no log folder is touched where the history will do.
    """
    known = {id: history.past_job(id) for id in tail.job_ids()}
    listed = []
    for id, past in known.items():
        if id not in running and _submitted_as(FoundJob(id, None), past) not in known:
            listed.append(_describe(FoundJob(id, None), past, with_folders))
    return listed


def describe(job: FoundJob) -> Listed:
    return _describe(job, history.past_job(job.id), True)


def with_outcomes(listed: Listed) -> Listed:
    """Adds to an array that Slurm still has the outcomes of its tasks that have ended."""
    if "tasks" not in listed:
        return listed
    tasks = {task["id"]: task for task in listed["tasks"]}
    for task in _tasks(FoundJob(listed["id"], None)):
        state = tasks.get(task["id"], task)["state"]
        if state in ("ended", *_OVER):
            tasks[task["id"]] = task if task["status"] or state == "ended" else task | {"cause": state}
    return listed | {"tasks": [tasks[id] for id in sorted(tasks, key=lambda id: order(id.partition("_")[2]))]}


def table(jobs: list[Listed]) -> list[str]:
    """Lays out a line for each job, and below an array one for each task."""
    rows = []
    for job in jobs:
        place = f"on {job['on']}: " if job.get("on") else ""
        rows.append(_row(job, job["id"], place + " ".join(job["command"].split())))
        rows += [_row(task, f"  {task['id']}", "") for task in job.get("tasks", ())]
    lines = columns([["JOB", "STARTED", "TIME", "OUTCOME", "FINDINGS", "COMMAND"], *rows]) if rows else []
    return [shorten(line, WIDTH) for line in lines]


def outcome(job: Listed) -> str:
    if job["state"] != "ended":
        return str(job["state"])
    cause = " ".join((job.get("cause") or job.get("problem") or "").split())
    return ", ".join(filter(None, [job.get("status") or "no report", shorten(cause, _CAUSE_WIDTH)]))


def _row(job: Listed, name: str, command: str) -> list[str]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["started"])) if job.get("started") else "-"
    seconds = "-" if job.get("seconds") is None else duration(job["seconds"])
    kinds = ",".join(dict.fromkeys(one["kind"] for one in job.get("findings", ())))
    return [name, started, seconds, outcome(job), kinds or "-", command]


def _submitted_as(job: FoundJob, past: history.PastJob | None) -> str:
    """Returns Slurm's id for the job or array that this rankrun ran in, if any."""
    if past or job.is_batch:
        return past.batch.partition("_")[0] if past else ""
    author = (own := job.ledger()) and own.author()
    return (author.array or author.batch) if author else ""


def _describe(job: FoundJob, past: history.PastJob | None, with_folder: bool) -> Listed:
    listed: Listed = {
        "id": job.name,
        "kind": finding.BATCH if job.is_batch else "job",
        "command": past.job["command"] if past else "",
        "host": None,
        "pid": None,
        "log_folder": None,
        "started": past.job["started"] if past else tail.began(job.id),
        "state": "ended",
        "ranks": [],
    }
    if driver := (detached := find_detached(job.id)) and detached.driver():
        listed |= {"host": driver.host, "command": listed["command"] or driver.command}
    if with_folder and os.path.isdir(folder := job.folder()) and (job.is_batch or not past or job.ledger()):
        listed["log_folder"] = os.path.realpath(folder)
    if past and past.ending:
        return listed | past.ending
    if not job.is_batch and (host := job.running_on()):
        return listed | _UNKNOWN | {"host": host, "state": "elsewhere"}
    if job.is_batch and not job.task and (tasks := _tasks(job)):
        return listed | _of_array(tasks)
    return listed | _from_report(job, has_command=bool(listed["command"]))


def _from_report(job: FoundJob, *, has_command: bool = True) -> Listed:
    found = None
    with contextlib.suppress(OSError):  # one folder that is out of reach must not end the list
        found = stored.stored_report(job)
    if not found:
        return _UNKNOWN | {"cause": _why_no_report(job)}
    report = report_from(found)
    started = {"started": report.job.started} if report.job else {}
    command = {"command": report.job.command} if report.job and not has_command else {}
    return history.ending_of(report) | started | command


def _why_no_report(job: FoundJob) -> str:
    if stored.was_killed(job) and (job.ledger() or not job.is_batch):
        return "its rankrun was killed"
    if job.is_batch and os.path.isdir(job.top()):
        return "it did not start" if tasks_with_output(job.top()) else "it left no output in its folder"
    return f"exit status {detached.status()}" if (detached := find_detached(job.id)) else "its logs are gone"


def _tasks(array: FoundJob) -> list[Listed]:
    """Describes those that have started, as if they had ended. Slurm is not asked."""
    return [
        {"id": one.name, "state": "ended", "started": None} | _from_report(one)
        for one in batch.tasks_of(array)
    ]


def _of_array(tasks: list[Listed]) -> Listed:
    """Sums the tasks up. The status is that of the first which did not succeed, as for `submit --wait`."""
    bad = [task for task in tasks if task["status"] != "ok"]
    first = (bad or tasks)[0]
    times = [(task["started"], task["started"] + task["seconds"]) for task in tasks if task["started"]]
    return _UNKNOWN | {
        "status": first["status"],
        "exit_code": first["exit_code"],
        "cause": f"{len(bad)} of {len(tasks)} tasks" if bad else None,
        "seconds": round(max(end for _, end in times) - min(times)[0], 1) if times else None,
        "tasks": tasks,
    }
