"""Implements `rankrun report`."""

import json
import os
from typing import Any

from rankrun._cli.live import batch, finding
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail, say
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records.detached import find_detached
from rankrun._records.ledger import REPORT, ledgers_in, report_of

Stored = dict[str, Any]  # what json reads of a report.json


def show(given: str | None, values: dict[str, Any]) -> int:
    job = finding.settled(finding.named(given) if given else finding.last())
    tasks = batch.tasks_of(job)
    reports = {one.name: _final_report(one) for one in tasks or [job]}
    found = {name: report for name, report in reports.items() if not isinstance(report, str)}
    if "json" not in values:
        for index, (name, report) in enumerate(found.items()):
            heading = ("\n" if index else "") + f"task {name.partition('_')[2]} ({name}):\n" if tasks else ""
            say(heading + _text(name, report))
    elif found:
        print(json.dumps(found if tasks else found[job.name], indent=2))
    return max([0, *(fail(f"job {name} {why}") for name, why in reports.items() if isinstance(why, str))])


def stored_report(job: FoundJob) -> Stored | None:
    paths = [report_of(folder := job.folder(), job.id)]
    if detached := find_detached(job.id):
        paths.insert(0, detached.path(REPORT))
    elif not job.ledger() and (not job.is_batch or not ledgers_in(folder)):
        paths.append(os.path.join(folder, REPORT))  # of a job that kept no ledger
    for path in filter(None, paths):
        try:
            with open(path, "rb") as file:
                report = json.load(file)
        except (FileNotFoundError, ValueError):
            continue
        if isinstance(report, dict) and report.keys() >= {"status", "exit_code", "causes"}:
            return report
    return None


def _final_report(job: FoundJob) -> Stored | str:
    """Returns the report, or a clause on why there is none."""
    if job.is_batch:
        state = batch.state_of(job)
        own = job.ledger()
        # A run that has closed its ledger has ended, though Slurm takes a moment to notice.
        if state and not (own and own.closed and state in ("running", "completing")):
            return f"has not ended. Its state in Slurm is {state}."
        errors = batch.errors_of(job)
        return stored_report(job) or "has ended with no report." + (errors and f" It said:\n{errors}")
    if job.entry and job.entry.kind in RANKRUNS:
        return f"has not ended. `rankrun logs -f {job.id}` follows it."
    if job.running_on():
        return f"has no report yet: it {job.whereabouts()}"
    lost = f"has left no report in {os.path.realpath(job.folder())}. Was its rankrun killed?"
    return stored_report(job) or f"{lost} `rankrun logs {job.id}` shows what it printed."


def _text(name: str, report: Stored) -> str:
    if report["status"] == "ok":
        return f"rankrun: job {name} succeeded."
    if report.get("text"):
        return str(report["text"])
    blocks = [f"rankrun: job {name} ended as {report['status']}, with exit status {report['exit_code']}."]
    for cause in report["causes"]:
        who = f"{name_ranks(cause['ranks'])} on {cause['host']}" if cause["ranks"] else cause["host"]
        blocks.append(f"Cause, {who}: {cause['message']}\n{cause['traceback']}".rstrip())
    return "\n\n".join(blocks)
