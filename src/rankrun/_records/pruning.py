"""Deletes old jobs' folders from rankrun's own state folder, which would otherwise grow without end.

A job that may still need its folder keeps it. Of a --log-dir only the link is removed.
"""

import contextlib
import os
import time

from rankrun._records import registry
from rankrun._records.ledger import (
    REPORT,
    SILENCE,
    Ledger,
    ledgers_in,
    names_in,
)
from rankrun._records.run_id import RUN_ID

KEPT_JOBS = 100
KEPT_CALLS = 90  # of one process, which counts as one job however many it runs
KEPT_OLDER_CALLS = 10  # beyond those, failed ones first
_RECENT = 10  # processes; the others keep only their last call and those older ones


def prune_jobs(jobs: str) -> None:
    """Deletes from the `jobs` folder whatever has ended and lies beyond the limits above."""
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
                import shutil  # 2.6 ms, which a job with nothing to delete is spared

                shutil.rmtree(path)
    if old:
        prune_history(jobs)


def prune_history(jobs: str) -> None:
    """Deletes the entries of jobs that the `jobs` folder has no more."""
    history = os.path.join(os.path.dirname(jobs), "history")
    entries = names_in(history)  # first, since a job makes its entry second
    for name in set(entries).difference(os.listdir(jobs)):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(history, name))


def _own_ledgers(path: str) -> list[Ledger]:
    return [ledger for ledger in ledgers_in(path) if ledger.run_id == os.path.basename(path)]


def _succeeded(path: str) -> bool:
    return any(ledger.state == "ok" for ledger in _own_ledgers(path))


def _has_ended(path: str) -> bool:
    if ledgers := ledgers_in(path):
        return not any(ledger.may_be_running() for ledger in ledgers)
    return os.path.exists(os.path.join(path, REPORT)) or is_quiet(path, SILENCE)


def is_quiet(path: str, seconds: float) -> bool:
    """Tells whether nothing in the folder has changed for so long."""
    try:
        paths = [path, *(os.path.join(path, name) for name in os.listdir(path))]
        return all(os.lstat(one).st_mtime < time.time() - seconds for one in paths)
    except OSError:
        return False
