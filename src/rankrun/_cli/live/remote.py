"""Passes a command on to the machine where --on has started its job."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.files import write_all
from rankrun._cli.away.calling import Caller, Unreachable, errand_about
from rankrun._cli.live import finding
from rankrun._cli.live.printing import fail
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records import registry, tail
from rankrun._records.away import AwayJob, away_jobs
from rankrun._records.detached import find_detached

_PATIENCE = 8.0  # with a host that nobody has asked about by name
_GONE: dict[str, Any] = {"state": "ended", "seconds": None, "status": None, "exit_code": None}
_MOST_CALLS = 8  # at once; sshd drops logins beyond ten


def named(given: str) -> tuple[AwayJob, str] | None:
    """Returns the job elsewhere that the word means, and its name there. One that is listed here wins."""
    array, _, task = given.partition("_")
    word, task = (array, f"_{task}") if array.isdigit() and task.isdigit() else (given, "")
    if not (found := [job for job in _unlisted() if finding.fits(word, job.id)]):
        return None
    entries = registry.entries()
    here = {*tail.known_jobs(), *(entry.id for entry in entries)}
    if exact := [job for job in found if job.id == word]:
        found, rivals = exact, []
    elif word in here or any(str(entry.pid) == word for entry in entries):
        return None
    else:
        rivals = [id for id in here - {job.id for job in found} if finding.fits(word, id)]
    # Two clusters may have given one number, and a cluster gives it again in the end.
    newest = {f"{job.id}  (rankrun --on {job.place} ...)": job for job in found}
    job = newest[finding.only(given, [*sorted(rivals), *newest], [], str)]
    return job, job.id + task


def meant_by(given: str | None, command: str) -> tuple[AwayJob, str] | None:
    """Returns the job elsewhere that a command is about. `ps` puts its answer together here."""
    if command == "ps":
        return None
    if given:
        return named(given)
    if not (jobs := _unlisted()):
        return None
    if command != "report" and (alive := [job for job, _ in running()]):
        kinds = RANKRUNS if command == "logs" else (*RANKRUNS, finding.BATCH)
        here = [one for one in registry.entries() if one.kind in kinds]
        here = [one for one in here if one.pid or registry.checked_state(one)]
        if len(alive) + len(here) > 1:
            lines = [f"{job.id}  {job.command}" for job in here]
            lines += [f"{job.id}  on {job.place}: {job.command}" for job in alive]
            raise UsageError(finding.several("jobs", lines, str))
        return alive[0], alive[0].id
    if command == "report" or (command == "logs" and not any(e.kind in RANKRUNS for e in registry.entries())):
        last = [id for id in tail.known_jobs() if id != jobs[-1].id][-1:]
        return None if last and tail.began(last[0]) > jobs[-1].started else (jobs[-1], jobs[-1].id)
    return None


def forward(
    job: AwayJob,
    name: str,
    command: str,
    values: dict[str, Any],
    show: Callable[[int, bytes], object] = write_all,
) -> int:
    switches = [f"--{key}" for key, value in values.items() if value is True]
    switches += [f"--{key}={value}" for key, value in values.items() if isinstance(value, str)]
    ranks = [f"--rank={rank}" for rank in values.get("rank", ())]
    errand = errand_about(job, [command, *switches, *ranks, name])
    # Only a console reads the same twice, so that a second call can go on where the first was cut.
    resumes = "follow" in values and job.kind != finding.BATCH and not ranks and "merge" not in values
    try:
        status = Caller(job.place, job.route, show=show).persist(errand, lambda: errand if resumes else None)
    except Unreachable as error:
        if command != "stop":
            raise
        if "force" not in values:
            return fail(f"{error}\nIf that machine is gone for good, --force takes the job off the list.")
        job.mark_over([_unanswered(job, job.id, f"{job.place} was given up.") | _GONE])
        return fail(f"{error}\nJob {job.id} is off the list, but was not stopped.")
    if command == "stop" and not status and name == job.id:
        job.mark_over()
        describe(job, name, _PATIENCE)  # which notes how it ended, since the host may be given up next
    return status


def gives(job: AwayJob, name: str, command: str, values: dict[str, Any]) -> bool:
    """Tries the host of a job that was fetched, since only that has its samples and its ranks' logs."""
    printed = bytearray()

    def keep(stream: int, data: bytes) -> None:
        printed.extend(data) if stream == 1 else write_all(stream, data)

    try:
        if not forward(job, name, command, values, keep):
            write_all(1, bytes(printed))
            return True
    except Unreachable as error:
        fail(str(error))
    fail("only the report was fetched, so this has no samples and no log.")
    return False


def running() -> list[tuple[AwayJob, list[dict[str, Any]]]]:
    """Lists the jobs that have not ended, or cannot be asked, with what `ps` has to say of each."""
    asked = _ask([job for job in _unlisted() if not job.over])
    return [
        (job, found) for job, listed in asked if (found := [one for one in listed if one["state"] != "ended"])
    ]


def everything() -> list[dict[str, Any]]:
    """Describes the jobs that this machine has no logs of. A host is asked only once about one that ended."""
    here = tail.job_ids()

    def is_here(job: AwayJob) -> bool:  # two clusters may have given one number, but not at one time
        return job.id in here and (job.kind != finding.BATCH or abs(tail.began(job.id) - job.started) < 60)

    jobs = [job for job in _unlisted() if not is_here(job)]
    noted = [(job, job.ending) for job in jobs if job.ending]
    return [
        one | {"started": job.started} | (_GONE if job.over and one["state"] == "unreachable" else {})
        for job, listed in noted + _ask([job for job in jobs if not job.ending])
        for one in listed
    ]


def _ask(jobs: list[AwayJob]) -> list[tuple[AwayJob, list[dict[str, Any]]]]:
    places: dict[str, list[AwayJob]] = {}
    for job in jobs:
        places.setdefault(job.place, []).append(job)
    with ThreadPoolExecutor(len(places) or 1) as pool:
        return [pair for pairs in pool.map(_ask_about, places.values()) for pair in pairs]


def _ask_about(jobs: list[AwayJob]) -> list[tuple[AwayJob, list[dict[str, Any]]]]:
    """Asks one host about its jobs. Where it proves silent, the rest do not wait again."""
    silence: list[str] = []

    def ask(job: AwayJob) -> list[dict[str, Any]]:
        listed = [_unanswered(job, job.id, silence[0])] if silence else describe(job, job.id, _PATIENCE)
        silence.extend(one["problem"] for one in listed if one["state"] == "unreachable")
        return listed

    with ThreadPoolExecutor(_MOST_CALLS) as pool:
        return list(zip(jobs, pool.map(ask, jobs), strict=True))


def describe(job: AwayJob, name: str, patience: float | None = None) -> list[dict[str, Any]]:
    """Returns what `ps --json` says there, and notes if the job has ended."""
    said = {1: bytearray(), 2: bytearray()}
    caller = Caller(
        job.place, job.route, show=lambda stream, data: said[stream].extend(data), patience=patience
    )
    try:
        status = caller.call(errand_about(job, ["ps", "--json", name]))
    except Unreachable as error:
        return [_unanswered(job, name, str(error))]
    complaint = said[2].decode(errors="replace").removeprefix("rankrun: ").strip()
    if status == 2:  # that machine has forgotten it
        listed = [_unanswered(job, name, f"{job.place} knows it no more.") | _GONE]
    elif status:
        listed = [_unanswered(job, name, complaint) | {"state": "unknown"}]
    else:
        listed = [
            one | {"on": job.place, "command": one["command"] or job.command} for one in json.loads(said[1])
        ]
    if name == job.id and all(one["state"] == "ended" for one in listed):
        job.mark_over(listed)
    return listed


def _unanswered(job: AwayJob, name: str, problem: str) -> dict[str, Any]:
    known = {"id": name, "kind": job.kind, "command": job.command, "on": job.place, "problem": problem}
    unknown = dict.fromkeys(("host", "pid", "log_folder"))
    seconds = round(time.time() - job.started, 1)
    return known | unknown | {"state": "unreachable", "started": job.started, "seconds": seconds, "ranks": []}


def _unlisted() -> list[AwayJob]:
    """Leaves out the jobs that this machine lists itself, as it does if it is the host or shares its home."""
    jobs = away_jobs()
    here = {(entry.id, entry.command) for entry in registry.entries()} if jobs else set()
    return [job for job in jobs if (job.id, job.command) not in here]


def is_kept(job: AwayJob) -> bool:
    """Tells whether this machine can answer for the job, in all but a single rank's log."""
    return job.kept and bool(find_detached(job.id))
