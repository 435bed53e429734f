"""Implements `rankrun ps`."""

import contextlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankrun._base.text import columns, duration, shorten
from rankrun._cli.live import batch, finding, remote, stored
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import WIDTH, say
from rankrun._observers.inspect import client
from rankrun._observers.inspect.messages import AskRanks
from rankrun._records import registry
from rankrun._records.detached import find_detached
from rankrun._records.registry import RegistryEntry

_MOST_STEPS = 8  # submitted jobs whose ranks are listed unasked; each costs Slurm a step
_STEP_TIME = 20

Listed = dict[str, Any]  # a job as `ps --json` shows it


def show(given: str | None, values: dict[str, Any]) -> int:
    listed = _one(given) if given else _all()
    if "json" in values:
        print(json.dumps(listed, indent=2))
    else:
        say("\n\n".join(map(_table, listed)) or "No jobs are running.")
    return 0


def _one(given: str) -> list[Listed]:
    if (jobs := remote.named(given)) and not remote.is_kept(jobs[0]):
        return remote.describe(*jobs)
    if leftovers := finding.leftovers_of(given):
        return [found for entry in leftovers if (found := _describe(FoundJob(entry.id, entry), True))]
    job = finding.settled(finding.named(given))
    return [_describe(job, True) or _unlisted(job._replace(entry=None))]


def _all() -> list[Listed]:
    with ThreadPoolExecutor(1 + _MOST_STEPS) as pool:
        elsewhere = pool.submit(remote.running)
        entries = finding.listed(lambda entry: True)
        looks = sum(entry.kind == finding.BATCH for entry in entries) <= _MOST_STEPS
        here = pool.map(lambda entry: _describe(FoundJob(entry.id, entry), looks), entries)
        return [*filter(None, here), *(job for _, jobs in elsewhere.result() for job in jobs)]


def _describe(job: FoundJob, looks: bool) -> Listed | None:
    """Gives None for a job that is not listed, or has just ended. `looks` allows a step of Slurm's."""
    if not (entry := batch.entry_of(job)):
        return None
    more: Listed = {"ranks": []}
    try:
        if entry.kind in client.RANKRUNS:
            more["ranks"] = client.ask(entry, AskRanks())
            state = "running" if more["ranks"] else "waiting"
        else:
            state = client.state_of(entry)
    except client.Silent:
        state = "silent" if entry in registry.entries() else ""
    if state and job.is_batch and entry.log_folder:
        if tasks := batch.task_states(job):
            more["tasks"] = [{"id": f"{job.id}_{task}", "state": its} for task, its in tasks.items()]
            state = "running" if "running" in tasks.values() else state
        elif looks and state == "running" and (answer := batch.run_beside(job, ["ps", "--json"], _STEP_TIME)):
            with contextlib.suppress(ValueError, LookupError):
                more["ranks"] = json.loads(answer[1])[0]["ranks"]
    return _fields(entry) | {"state": state} | more if state else None


def _fields(entry: RegistryEntry) -> Listed:
    fields = {name: getattr(entry, name) for name in ("id", "kind", "command", "host", "pid", "log_folder")}
    return fields | {"seconds": round(time.time() - entry.started, 1)}


def _unlisted(job: FoundJob) -> Listed:
    """Describes a job that has ended, or whose rankrun is out of reach."""
    driver = (detached := find_detached(job.id)) and detached.driver()
    host = None if job.is_batch else job.running_on()
    report = (None if host else stored.stored_report(job)) or {}
    return {
        "id": job.name,
        "kind": finding.BATCH if job.is_batch else "job",
        "command": driver.command if driver else "",
        "host": host or (driver.host if driver else None),
        "pid": None,
        "log_folder": os.path.realpath(folder) if os.path.isdir(folder := job.folder()) else None,
        "seconds": None,
        "state": "elsewhere" if host else "ended",
        "ranks": [],
        "status": report.get("status"),
        "exit_code": report.get("exit_code"),
    }


def _table(job: Listed) -> str:
    facts = [
        f"on {job['host']}" if job["state"] == "elsewhere" else job["state"],
        None if job["seconds"] is None else duration(job["seconds"]),
        job["pid"] and f"pid {job['pid']}",
        job.get("status") and f"{job['status']}, exit status {job['exit_code']}",
    ]
    place = f" on {job['on']}" if job.get("on") else ""
    title = f"{job['kind']} {job['id']}{place} ({', '.join(filter(None, facts))})"
    rows = [["RANK", "HOST", "PID", "STATE", "CPU", "MEMORY"]] if job["ranks"] else []
    for rank in job["ranks"]:
        cpu = "-" if rank["cpu_percent"] is None else f"{rank['cpu_percent']:.0f}%"
        memory = "-" if rank["memory_bytes"] is None else f"{rank['memory_bytes'] / 2**20:,.0f} MiB"
        rows.append([str(rank["rank"]), rank["host"], str(rank["pid"] or "-"), rank["state"], cpu, memory])
    if tasks := job.get("tasks"):
        rows = [["TASK", "STATE"], *([task["id"], task["state"]] for task in tasks)]
    title = shorten(f"{title}: {job['command']}" if job["command"] else title, WIDTH)
    return "\n  ".join([title, *columns(rows), *job.get("problem", "").splitlines()])
