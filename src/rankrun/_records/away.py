"""Remembers the jobs that --on has started elsewhere, and the way to each, for later commands.

A record holds none of rankrun's flags, and no variable but search paths, since those may be secrets.
"""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from rankrun._records.ledger import names_in
from rankrun._records.pruning import KEPT_JOBS
from rankrun._records.state import state_folder, write_whole

# The keys of the records that led to this process. Both machines may have one home, and so the same records.
came_by: list[str] = []


class AwayJob(NamedTuple):
    key: str  # the id of the job that took the project there, by which its outputs are fetched
    id: str  # as its own machine knows it: the key, or Slurm's
    kind: str
    command: str  # for people to read
    started: float
    place: str  # what messages call that machine
    route: list[str]  # a command that starts `rankrun --serve` there
    over: bool = False  # it is known to have ended, so `ps` need not ask
    kept: bool = False  # its console and report have been fetched
    ending: list[dict[str, Any]] | None = None  # what `ps --json` said there, once it had ended

    def save(self) -> None:
        """Raises OSError."""
        write_whole(_path(self.key), self._asdict())

    def mark_over(self, ending: list[dict[str, Any]] | None = None) -> None:
        with contextlib.suppress(OSError):
            self._replace(over=True, ending=ending or self.ending).save()


def away_jobs() -> list[AwayJob]:
    """Lists them, oldest first."""
    found = []
    with contextlib.suppress(OSError):
        for name in names_in(state_folder("away")):
            path = _path(name.removesuffix(".json"))
            with contextlib.suppress(OSError, ValueError, TypeError), open(path, "rb") as file:
                found.append(AwayJob(**json.load(file)))
    return sorted((job for job in found if job.key not in came_by), key=lambda job: job.started)


def prune_away(is_needed: Callable[[AwayJob], bool]) -> None:
    for job in away_jobs()[:-KEPT_JOBS]:
        if job.over and not is_needed(job):
            with contextlib.suppress(OSError):
                os.unlink(_path(job.key))


def _path(key: str) -> str:
    return os.path.join(state_folder("away"), f"{key}.json")
