"""Deletes old jobs' folders from rankrun's own state folder. A job that may still need its own keeps it."""

import contextlib
import json
import os
import time

from rankrun._records import registry
from rankrun._records.ledger import (
    REPORT,
    RUN_ID,
    SILENCE,
    Ledger,
    is_folder,
    ledgers_in,
    names_in,
    report_of,
)

KEPT_JOBS = 100
KEPT_CALLS = 90  # of one process, which counts as one job however many it runs
KEPT_OLDER_CALLS = 10  # beyond those, failed ones first
_RECENT = 10  # processes; the others keep only their last call and those older ones
_LONGEST_QUEUE = 60 * 86400.0
_ANSWER_TIME = 30


def prune_jobs(jobs: str) -> None:
    by_process: dict[str, list[str]] = {}
    for name in filter(RUN_ID.fullmatch, reversed(names_in(jobs))):
        by_process.setdefault(name[-4:], []).append(os.path.join(jobs, name))
    old: list[str] = []
    for age, paths in enumerate(by_process.values()):
        older = paths[KEPT_CALLS if age < _RECENT else 1 :]
        if age >= KEPT_JOBS:
            old += paths
        elif len(older) > KEPT_OLDER_CALLS:
            old += sorted(older, key=_succeeded)[KEPT_OLDER_CALLS:]
    in_use = registry.folders_in_use() if old else set()
    for path in old:
        with contextlib.suppress(OSError):
            if os.path.realpath(path) in in_use:
                continue
            if os.path.islink(path):  # to a --log-dir
                if not any(own.may_be_running() for own in _own_ledgers(path)):
                    os.unlink(path)
            elif _has_ended(path):
                _remove(path)


def prune_submitted(submitted: str, jobs: str) -> None:
    """A report does not show that a batch job is over, since Slurm may run it again."""
    names = list(filter(RUN_ID.fullmatch, names_in(submitted)))[:-KEPT_JOBS]
    paths = [os.path.realpath(os.path.join(submitted, name)) for name in names]
    ids = {os.path.realpath(os.path.join(jobs, id)): id for id in names_in(jobs) if id.isdigit()}
    # This Slurm does not know the jobs of another cluster that shares the folder.
    old = [path for path in paths if (path in ids and _is_final(path)) or _is_quiet(path, _LONGEST_QUEUE)]
    if old and (queued := _queued()) is not None:
        in_use = registry.folders_in_use()
        for path in old:
            if ids.get(path) not in queued and path not in in_use and not _any_running(path):
                with contextlib.suppress(OSError):
                    _remove(path)


def _own_ledgers(path: str) -> list[Ledger]:
    return [ledger for ledger in ledgers_in(path) if ledger.run_id == os.path.basename(path)]


def _succeeded(path: str) -> bool:
    return any(ledger.state == "ok" for ledger in _own_ledgers(path))


def _has_ended(path: str) -> bool:
    if ledgers := ledgers_in(path):
        return not any(ledger.may_be_running() for ledger in ledgers)
    return os.path.exists(os.path.join(path, REPORT)) or _is_quiet(path, SILENCE)


def _is_quiet(path: str, seconds: float) -> bool:
    """Whether nothing in the folder has changed for so long."""
    try:
        paths = [path, *(os.path.join(path, name) for name in os.listdir(path))]
        return all(os.lstat(one).st_mtime < time.time() - seconds for one in paths)
    except OSError:
        return False


def _places(path: str) -> list[str]:
    """The tasks of an array have a folder each."""
    inner = (os.path.join(path, name) for name in names_in(path))
    return [path, *filter(is_folder, inner)]


def _any_running(path: str) -> bool:
    return any(ledger.may_be_running() for place in _places(path) for ledger in ledgers_in(place))


def _is_final(path: str) -> bool:
    """Whether it has reports, and none of an ending that a requeue follows."""
    statuses = set()
    for place in _places(path):
        report = report_of(place) or os.path.join(place, REPORT)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError), open(report, "rb") as file:
            statuses.add(json.load(file)["status"])
    return bool(statuses) and statuses.isdisjoint(("interrupted", "error"))


def _queued() -> set[str] | None:
    """The ids of this user's unfinished jobs and arrays, or None if Slurm does not tell."""
    import subprocess

    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # filters
    argv = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%A %F"]
    try:
        done = subprocess.run(argv, env=env, capture_output=True, timeout=_ANSWER_TIME, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return set(os.fsdecode(done.stdout).split())


def _remove(folder: str) -> None:
    """shutil would cost every job a few milliseconds to import."""
    with os.scandir(folder) as entries:
        for entry in entries:
            (_remove if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    os.rmdir(folder)
