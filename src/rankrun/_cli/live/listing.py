"""Implements `rankrun ps`."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankrun._base.text import amount, columns, duration, shorten
from rankrun._cli.live import batch, finding, past, remote
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.past import Listed
from rankrun._cli.live.printing import WIDTH, say
from rankrun._observers.inspect import client
from rankrun._observers.inspect.requests import AskRanks
from rankrun._records import registry
from rankrun._records.registry import RegistryEntry

_MOST_STEPS = 8  # submitted jobs whose ranks are listed unasked; each costs Slurm a step
_STEP_TIME = 20


def show(given: str | None, values: dict[str, Any]) -> int:
    listed = _one(given) if given else _with_the_past("json" in values) if "all" in values else _all()
    if "json" in values:
        print(json.dumps(listed, indent=2))
    elif "all" in values and not given:
        over = [job for job in listed if job["state"] == "ended"]
        blocks = [_table(job) for job in listed if job["state"] != "ended"]
        say("\n\n".join(filter(None, [*blocks, "\n".join(past.table(over))])) or "There are no jobs.")
    else:
        say("\n\n".join(map(_table, listed)) or "No jobs are running.")
    return 0


def _one(given: str) -> list[Listed]:
    if (jobs := remote.named(given)) and not remote.is_kept(jobs[0]):
        return remote.describe(*jobs)
    if leftovers := finding.leftovers_of(given):
        return [found for entry in leftovers if (found := _describe(FoundJob(entry.id, entry), True))]
    job = finding.settled(finding.named(given))
    listed = _describe(job, True)
    return [past.with_outcomes(listed) if listed else past.describe(job._replace(entry=None))]


def _all() -> list[Listed]:
    with ThreadPoolExecutor(1 + _MOST_STEPS) as pool:
        elsewhere = pool.submit(remote.running)
        here = _here(pool, finding.listed(lambda entry: True))
        return [*here, *(job for _, jobs in elsewhere.result() for job in jobs)]


def _with_the_past(with_folders: bool) -> list[Listed]:
    with ThreadPoolExecutor(1 + _MOST_STEPS) as pool:
        elsewhere = pool.submit(remote.everything)
        here = list(map(past.with_outcomes, _here(pool, registry.entries())))
        others = past.all_but({job["id"] for job in here}, with_folders=with_folders)
        listed = [*here, *others, *elsewhere.result()]
    return sorted(listed, key=lambda job: job["started"], reverse=True)


def _here(pool: ThreadPoolExecutor, entries: list[RegistryEntry]) -> list[Listed]:
    looks = sum(entry.kind == finding.BATCH for entry in entries) <= _MOST_STEPS
    return list(filter(None, pool.map(lambda entry: _describe(FoundJob(entry.id, entry), looks), entries)))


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
    return fields | {"started": entry.started, "seconds": round(time.time() - entry.started, 1)}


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
        memory = "-" if rank["memory_bytes"] is None else amount(rank["memory_bytes"])
        rows.append([str(rank["rank"]), rank["host"], str(rank["pid"] or "-"), rank["state"], cpu, memory])
    if tasks := job.get("tasks"):
        rows = [["TASK", "STATE"], *([task["id"], past.outcome(task)] for task in tasks)]
    told = [job.get("cause"), *(one["message"].partition("\n")[0] for one in job.get("findings", ()))]
    title = shorten(f"{title}: {job['command']}" if job["command"] else title, WIDTH)
    return "\n  ".join([title, *columns(rows), *filter(None, told), *job.get("problem", "").splitlines()])
