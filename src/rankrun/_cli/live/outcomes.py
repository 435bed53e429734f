"""Implements `rankrun report`."""

import json
from typing import Any

from rankrun._cli.live import stored
from rankrun._cli.live.printing import fail, say
from rankrun._cli.live.stored import Stored
from rankrun._model.stack_groups import name_ranks


def show(given: str | None, values: dict[str, Any]) -> int:
    jobs = stored.of_job(given)
    found = [(job, job.report) for job in jobs if job.report]
    if "json" not in values:
        for index, (job, report) in enumerate(found):
            heading = ("\n" if index else "") + f"task {job.task} ({job.name}):\n" if job.task else ""
            say(heading + _text(job.name, report))
    elif found:
        by_name = {job.name: report for job, report in found}
        print(json.dumps(by_name if jobs[0].task else found[0][1], indent=2))
    return max([0, *(fail(f"job {job.name} {job.lack}") for job in jobs if not job.report)])


def closing_words(name: str, report: Stored) -> str:
    """Gives the findings and then the failure, as the job's console ended. A healthy job has none."""
    findings = "\n".join(f"rankrun: {one['message']}" for one in report.get("findings") or ())
    return "\n".join(filter(None, [findings, "" if report["status"] == "ok" else _failure(name, report)]))


def _text(name: str, report: Stored) -> str:
    success = f"rankrun: job {name} succeeded." if report["status"] == "ok" else ""
    return "\n".join(filter(None, [success, closing_words(name, report)]))


def _failure(name: str, report: Stored) -> str:
    if report.get("text"):
        return str(report["text"])
    blocks = [f"rankrun: job {name} ended as {report['status']}, with exit status {report['exit_code']}."]
    for cause in report["causes"]:
        who = f"{name_ranks(cause['ranks'])} on {cause['host']}" if cause["ranks"] else cause["host"]
        blocks.append(f"Cause, {who}: {cause['message']}\n{cause['traceback']}".rstrip())
    return "\n\n".join(blocks)
