"""Implements `rankrun ps`, `stacks`, `logs` and `stop`, which act on a job from another terminal.

They find the job in the registry. `logs` then reads its files, and the others ask its rankrun over a socket.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.text import columns, duration, shorten
from rankrun._cli.submit.folder import of_task, tasks_with_output
from rankrun._cli.syntax import Flag, Syntax, help_rows
from rankrun._model import stack_groups
from rankrun._model.frame import Companion, Frame
from rankrun._observers.inspect import client
from rankrun._observers.inspect.messages import AskRanks, AskStacks
from rankrun._records import registry, tail
from rankrun._records.registry import RegistryEntry
from rankrun._records.run_id import RUN_ID

_RANK = Flag("--rank", "N", "only this rank; repeatable", int, repeats=True)
_JOB = "JOB is its id, the start or the end of that, or its rankrun's pid."
_APPEAR_TIME = 0.4  # a job is listed from shortly after its start
_NATIVE_TIME = 70.0
_LISTED = 10  # jobs that a message names at most
_WIDTH = 200

_Values = dict[str, Any]


def ps(words: list[str]) -> int:
    summary = "List your running jobs, and each rank's host, pid, state, CPU and memory."
    return _run("ps", words, _ps, summary, Flag("--json", "", "print a list with an object for each job"))


def stacks(words: list[str]) -> int:
    summary = "Show where the ranks of a running job are. Ranks at one place are shown once."
    native = Flag("--native", "", "add native frames; py-spy pauses each rank")
    return _run("stacks", words, _stacks, summary, _RANK, native)


def logs(words: list[str]) -> int:
    summary = "Print the output of a job: by default the running one, or else the last."
    follow = Flag("--follow", "", "go on printing until the job ends", short="-f")
    return _run("logs", words, _logs, summary, _RANK, follow)


def stop(words: list[str]) -> int:
    summary = "Stop a job as SIGTERM would, and wait until its ranks are gone."
    return _run("stop", words, _stop, summary, Flag("--force", "", "kill at once, with no grace"))


def _run(
    name: str, words: list[str], act: Callable[[str | None, _Values], int], summary: str, *flags: Flag
) -> int:
    """Reads the words, and calls `act` with the job that they name, if any, and the flags' values."""
    values, jobs = Syntax(f"rankrun {name}", abbreviated=flags, runs_program=False).split(words)
    if values.get("help"):
        print(f"usage: rankrun {name} [options] [JOB]\n\n{summary}\n{_JOB}\n\noptions:\n{help_rows(flags)}")
        return 0
    if len(jobs) > 1:
        raise UsageError(f"{name} takes one job, so leave out {jobs[1]!r}. See rankrun {name} --help.")
    try:
        return act(jobs[0] if jobs else None, values)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(f"{error.filename or name}: {error.strerror}")


def _ps(given: str | None, values: _Values) -> int:
    entries = (_leftovers_of(given) or [_choose(given)]) if given else _entries(lambda entry: True)
    listed = [found for entry in entries if (found := _describe(entry))["state"]]
    if "json" in values:
        print(json.dumps(listed, indent=2))
    else:
        _print("\n\n".join(map(_table, listed)) or "No jobs are running.")
    return 0


def _describe(entry: RegistryEntry) -> dict[str, Any]:
    """Returns the entry as `ps --json` shows it. Its state is empty if it has just ended."""
    try:
        if entry.kind in client.RANKRUNS:
            ranks = client.ask(entry, AskRanks())
            state = "running" if ranks else "waiting"
        else:
            ranks, state = [], client.state_of(entry)
    except client.Silent:
        ranks, state = [], "silent" if entry in registry.entries() else ""
    fields = {name: getattr(entry, name) for name in ("id", "kind", "command", "host", "pid", "log_folder")}
    return fields | {"state": state, "seconds": round(time.time() - entry.started, 1), "ranks": ranks}


def _table(job: dict[str, Any]) -> str:
    process = f", pid {job['pid']}" if job["pid"] else ""
    title = (
        f"{job['kind']} {job['id']} ({job['state']}, {duration(job['seconds'])}{process}): {job['command']}"
    )
    rows = [["RANK", "HOST", "PID", "STATE", "CPU", "MEMORY"]] if job["ranks"] else []
    for rank in job["ranks"]:
        cpu = "-" if rank["cpu_percent"] is None else f"{rank['cpu_percent']:.0f}%"
        memory = "-" if rank["memory_bytes"] is None else f"{rank['memory_bytes'] / 2**20:,.0f} MiB"
        rows.append([str(rank["rank"]), rank["host"], str(rank["pid"] or "-"), rank["state"], cpu, memory])
    return "\n  ".join([shorten(title, _WIDTH), *columns(rows)])


def _frames(rows: Any) -> list[Frame]:
    return [Frame(*row) for row in rows or ()]


def _stacks(given: str | None, values: _Values) -> int:
    entry, native = _choose(given, only_jobs=True), "native" in values
    try:
        found = client.ask(entry, AskStacks(native), _NATIVE_TIME if native else client.ANSWER_TIME)
    except client.Silent:
        over = entry not in registry.entries()
        return _fail(f"job {entry.id} " + ("has ended." if over else "does not answer. Is it suspended?"))
    if not found:
        return _fail(f"job {entry.id} has no ranks now: it is waiting for nodes.")
    wanted = set(
        _chosen_ranks(values.get("rank"), [rank for place in found for rank in place["ranks"]], entry.id)
    )
    blocks = []
    for place in found:
        if ranks := sorted(wanted.intersection(place["ranks"])):
            frames = _frames(place["frames"])
            others = [Companion(*one) for one in place.get("companions", ())]
            others = [one._replace(frames=_frames(one.frames), origin=_frames(one.origin)) for one in others]
            if ranks != place["ranks"]:
                others = [one._replace(pid=0) for one in others]  # they may be another rank's
            clause, stack = stack_groups.describe(stack_groups.Place(ranks, place["state"], frames, others))
            blocks.append(f"{stack_groups.heading(ranks, clause)}\n{stack}".rstrip())
    _print("\n\n".join(blocks))
    if native and all(frame[1] for place in found for frame in place["frames"]):
        return _fail("no native frames: they need py-spy (pip install py-spy) and leave to use ptrace.")
    return 0


def _logs(given: str | None, values: _Values) -> int:
    running = {entry.id: entry for entry in registry.entries() if entry.kind in client.RANKRUNS}
    known = tail.known_jobs()
    array, _, task = (given or "").partition("_")  # Slurm names a task of an array 123_4
    if task and array in known:
        job = array
    elif given:
        task = ""
        pids = {str(entry.pid): entry.id for entry in running.values()}
        job = pids.get(given) or _match(given, known, "with logs", str)
    elif running:
        job = _choose(None, only_jobs=True).id
    elif known:
        job = known[-1]
    else:
        raise UsageError("no job has left logs yet.")
    folder = of_task(tail.folder_of(job), task)
    if (tasks := tasks_with_output(folder)) and all(tasks) and job.isdigit():
        statuses = []
        for task in tasks:
            _print(f"task {task} ({job}_{task}):")
            statuses.append(_logs(f"{job}_{task}", values))
        return max(statuses)
    if not (existing := tail.ranks_in(folder, job)):
        return _fail(f"job {job} has no logs in {os.path.realpath(folder)}.")
    ranks = _chosen_ranks(values.get("rank"), existing, job)
    entry, follow = running.get(job), "follow" in values
    if follow and not entry and not tail.has_ended(folder, job):
        entry = next(iter(_entries(lambda entry: entry.id == job)), None)

    def goes_on() -> bool:
        return bool(follow and entry and registry.is_alive(entry) and not tail.has_ended(folder, job))

    tail.show(folder, job, ranks, sys.stdout.buffer, label=len(ranks) > 1, running=goes_on)
    return 0


def _stop(given: str | None, values: _Values) -> int:
    status = 0
    for entry in _leftovers_of(given) or [_choose(given)]:
        if problem := client.stop(entry, "force" in values):
            status = _fail(f"cannot stop {entry.id}: {problem}")
        else:
            print(f"Stopped {entry.kind} {entry.id}.")
    return status


def _leftovers_of(given: str | None) -> list[RegistryEntry]:
    """Returns one job's leftovers, which have an entry for each node. It must be named, or be alone."""
    jobs: dict[str, list[RegistryEntry]] = {}
    for entry in registry.entries():
        found = RUN_ID.match(entry.id) if entry.kind == "leftovers" else None
        jobs.setdefault(found[0] if found else entry.id, []).append(entry)
    named = [job for job in jobs if not given or job.startswith(given) or job.endswith(given)]
    return [entry for entry in jobs[named[0]] if entry.kind == "leftovers"] if len(named) == 1 else []


def _entries(wanted: Callable[[RegistryEntry], bool]) -> list[RegistryEntry]:
    """Returns the wanted entries. If there is none, it waits a moment for a job that has just started."""
    deadline = time.monotonic() + _APPEAR_TIME
    while not (found := list(filter(wanted, registry.entries()))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _choose(given: str | None, *, only_jobs: bool = False) -> RegistryEntry:
    """Returns the named entry, or by default the one job, else the one joined node, else the one entry."""
    entries = _entries(lambda entry: entry.kind in client.RANKRUNS or not only_jobs)
    by_id = {entry.id: entry for entry in entries}

    def line(id: str) -> str:
        return shorten(f"{id}  {by_id[id].command}", _WIDTH)

    if given:
        by_pid = [entry for entry in entries if str(entry.pid) == given]
        return by_pid[0] if len(by_pid) == 1 else by_id[_match(given, by_id, "running", line)]
    for kind in client.RANKRUNS:
        entries = [entry for entry in entries if entry.kind == kind] or entries
    if not entries:
        raise UsageError("no job is running.")
    if len(entries) > 1:
        what = "nodes" if entries[0].kind == "node" else "jobs"
        listing = _listing([e.id for e in entries], line)
        raise UsageError(f"{len(entries)} {what} are running. Name one:{listing}")
    return entries[0]


def _match(given: str, ids: Collection[str], which: str, line: Callable[[str], str]) -> str:
    """Returns the one id that is, starts with or ends with what was given. Raises UsageError."""
    found = [given] if given in ids else [id for id in ids if id.startswith(given) or id.endswith(given)]
    if len(found) > 1:
        raise UsageError(f"{given!r} could be any of these jobs:{_listing(found, line)}")
    if not found:
        others = f"Jobs {which}:{_listing(list(ids), line)}" if ids else f"There are no jobs {which}."
        raise UsageError(f"there is no job {given!r}. {others}")
    return found[0]


def _listing(ids: Sequence[str], line: Callable[[str], str]) -> str:
    earlier = [f"({len(ids) - _LISTED} earlier ones)"] if len(ids) > _LISTED else []
    return "".join(f"\n  {text}" for text in [*earlier, *map(line, ids[-_LISTED:])])


def _chosen_ranks(given: list[int] | None, existing: list[int], job: str) -> list[int]:
    if unknown := set(given or ()).difference(existing):
        raise UsageError(f"job {job} has no rank {min(unknown)}. It has {stack_groups.name_ranks(existing)}.")
    return sorted(set(given or existing))


def _print(text: str) -> None:
    """Prints a line that may hold arguments and file names, which need not be valid text."""
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))


def _fail(text: str) -> int:
    print(f"rankrun: {text}", file=sys.stderr)
    return 1
