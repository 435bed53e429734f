"""Says which of this machine's jobs a word means, whether that runs or has ended."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.text import shorten
from rankrun._cli.live.printing import WIDTH
from rankrun._cli.submit.folder import of_task
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records import registry, tail
from rankrun._records.detached import find_detached
from rankrun._records.ledger import Ledger, find_ledger
from rankrun._records.registry import RegistryEntry
from rankrun._records.run_id import RUN_ID
from rankrun._records.state import state_folder

BATCH = "slurm"  # the kind of a submitted job's entry
_APPEAR_TIME = 0.4  # a job is listed from shortly after its start
_SETTLE_TIME = 15.0
_LISTED = 10  # jobs that a message names at most


class FoundJob(NamedTuple):
    id: str
    entry: RegistryEntry | None  # while it is listed as running or queued
    task: str = ""  # of an array

    @property
    def name(self) -> str:
        return f"{self.id}_{self.task}" if self.task else self.id

    @property
    def is_batch(self) -> bool:
        return self.id.isdigit() and (not self.entry or self.entry.kind == BATCH)

    def top(self) -> str:
        """Returns the folder that the job was given."""
        return os.path.realpath(os.path.join(state_folder("jobs"), self.id))

    def folder(self) -> str:
        """Returns the folder that has its logs now."""
        return (
            own.folder
            if self.task and (own := self.ledger())
            else of_task(tail.folder_of(self.id), self.task)
        )

    def ledger(self) -> Ledger | None:
        return find_ledger(of_task(self.top(), self.task), self.id)

    def running_on(self) -> str | None:
        """Names the machine of its rankrun, if that may still run, whether or not it is listed here."""
        if detached := find_detached(self.id):
            return driver.host if detached.may_be_running() and (driver := detached.driver()) else None
        own = self.ledger()
        return author.host if own and own.may_be_running() and (author := own.author()) else None

    def whereabouts(self) -> str:
        """Says in a clause why a job that is not listed here cannot be reached."""
        if self.is_batch or not (host := self.running_on()):
            return "has ended."
        if host == os.uname().nodename:
            return "is starting or ending, or runs in another container."
        return f"was started on {host}. Run this command there, or with --on {host}."


def named(given: str) -> FoundJob:
    """Returns the job with this id, start or end of an id, or pid. Running ones come first."""
    array, _, task = given.partition("_")  # Slurm names a task of an array 123_4
    given, task = (array, task) if array.isdigit() and task.isdigit() else (given, "")
    known = tail.known_jobs()

    def is_meant(entry: RegistryEntry) -> bool:
        return fits(given, entry.id) or str(entry.pid) == given

    entries = registry.entries() if given in known else listed(is_meant)
    by_id = {entry.id: entry for entry in entries}
    by_pid = [entry for entry in entries if str(entry.pid) == given]
    if given in by_id or given in known:
        id = given
    elif len(by_pid) == 1:
        id = by_pid[0].id
    else:
        running = {entry.id: entry for entry in registry.entries()}
        ids = [id for id in running if fits(given, id)] or [id for id in known if fits(given, id)]
        id = only(given, ids, [*(id for id in known if id not in running), *running], _describer(entries))
    return FoundJob(id, by_id.get(id), task)


def is_path(given: str) -> bool:
    """Tells whether the word names a file or folder. Without a slash, a job's id goes first."""
    word = given.partition("_")[0] if given[:1].isdigit() else given
    return os.sep in given or (os.path.exists(given) and not any(fits(word, id) for id in tail.job_ids()))


def settled(job: FoundJob) -> FoundJob:
    """Waits for a job of this machine that is not listed yet, or is just writing its report."""
    deadline = time.monotonic() + _SETTLE_TIME
    while not (job.entry or job.is_batch) and job.running_on() == os.uname().nodename:
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
        job = job._replace(entry=next((one for one in registry.entries() if one.id == job.id), None))
    return job


def running(*kinds: str) -> FoundJob:
    """Returns the one job, else the one joined node, else the one entry of these kinds, or of any."""
    entries = listed(lambda entry: not kinds or entry.kind in kinds)
    for kind in RANKRUNS:
        entries = [entry for entry in entries if entry.kind == kind] or entries
    if len(entries) > 1:  # a submitted job's entry stays until somebody asks Slurm
        entries = [entry for entry in entries if entry.kind != BATCH or registry.checked_state(entry)]
    if not entries:
        raise UsageError("no job is running. `rankrun ps -a` lists those that have ended.")
    if len(entries) > 1:
        what = "nodes" if entries[0].kind == "node" else "jobs"
        raise UsageError(several(what, [entry.id for entry in entries], _describer(entries)))
    return FoundJob(entries[0].id, entries[0])


def with_ranks(given: str | None) -> FoundJob:
    """Returns the job whose ranks a command is to look at: the named one, else the running one."""
    job = settled(named(given)) if given else running(*RANKRUNS, BATCH)
    if job.entry and job.entry.kind not in (*RANKRUNS, BATCH):
        raise UsageError(f"{job.id} is no job, and has no ranks: `rankrun ps` lists it as {job.entry.kind}.")
    return job


def last() -> FoundJob:
    if not (known := tail.known_jobs()):
        raise UsageError("no job has left logs yet.")
    return named(known[-1])


def leftovers_of(given: str | None) -> list[RegistryEntry]:
    """Returns one job's leftovers, which have an entry for each node. It must be named, or be alone."""
    jobs: dict[str, list[RegistryEntry]] = {}
    for entry in registry.entries():
        found = RUN_ID.match(entry.id) if entry.kind == "leftovers" else None
        jobs.setdefault(found[0] if found else entry.id, []).append(entry)
    meant = [job for job in jobs if not given or fits(given, job)]
    return [entry for entry in jobs[meant[0]] if entry.kind == "leftovers"] if len(meant) == 1 else []


def listed(wanted: Callable[[RegistryEntry], bool]) -> list[RegistryEntry]:
    """Returns the wanted entries. If there is none, it waits a moment for a job that has just started."""
    deadline = time.monotonic() + _APPEAR_TIME
    while not (found := list(filter(wanted, registry.entries()))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def fits(given: str, id: str) -> bool:
    return id.startswith(given) or id.endswith(given)


def only(given: str, found: Sequence[str], others: Collection[str], line: Callable[[str], str]) -> str:
    """Returns the one id that was found for what was given. Raises UsageError."""
    if len(found) > 1:
        raise UsageError(f"{given!r} could be any of these jobs:{_listing(found, line)}")
    if not found:
        rest = f"There are these:{_listing(list(others), line)}" if others else "There are no jobs."
        raise UsageError(f"there is no job {given!r}. {rest}")
    return found[0]


def several(what: str, ids: Sequence[str], line: Callable[[str], str]) -> str:
    return f"{len(ids)} {what} are running. Name one:{_listing(ids, line)}"


def chosen_ranks(given: list[int] | None, existing: list[int], job: str) -> list[int]:
    if unknown := set(given or ()).difference(existing):
        raise UsageError(f"job {job} has no rank {min(unknown)}. It has {name_ranks(existing)}.")
    return sorted(set(given or existing))


def _describer(entries: list[RegistryEntry]) -> Callable[[str], str]:
    commands = {entry.id: entry.command for entry in [*entries, *registry.entries()]}
    return lambda id: f"{id}  {commands.get(id, '')}".rstrip()


def _listing(ids: Sequence[str], line: Callable[[str], str]) -> str:
    earlier = [f"({len(ids) - _LISTED} earlier ones)"] if len(ids) > _LISTED else []
    return "".join(f"\n  {shorten(text, WIDTH)}" for text in [*earlier, *map(line, ids[-_LISTED:])])
