"""Implements `rankrun logs`."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from rankrun._cli.live import batch, finding, stored
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail, say
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records import registry, tail
from rankrun._records.detached import find_detached

_POLL = 0.1


def show(given: str | None, values: dict[str, Any]) -> int:
    if given:
        job = finding.named(given)
    elif any(entry.kind in RANKRUNS for entry in registry.entries()):
        job = finding.running(*RANKRUNS)
    else:
        job = finding.last()
    ranks, follow = values.get("rank"), "follow" in values
    if not ranks and (detached := find_detached(job.id)):
        detached.show(follow=follow)
        return 0
    if not job.is_batch:
        return _of_ranks(job, ranks, lambda: follow and bool(job.running_on()))
    statuses = []
    for task in batch.tasks_of(job) or [job]:
        if task != job:
            say(f"task {task.task} ({task.name}):")
        statuses.append(_follow_batch(task, ranks) if follow else _of_batch(task, ranks))
    return max(statuses)


def _of_ranks(job: FoundJob, wanted: list[int] | None, goes_on: Callable[[], bool]) -> int:
    folder = job.folder()
    while not (existing := tail.ranks_in(folder, job.id)):
        if not goes_on() and not tail.ranks_in(folder, job.id):
            return fail(f"job {job.name} has no logs in {os.path.realpath(folder)}.")
        time.sleep(_POLL)
    ranks = finding.chosen_ranks(wanted, existing, job.name)
    tail.show(folder, job.id, ranks, sys.stdout.buffer, label=len(ranks) > 1, running=goes_on)
    return 0


def _of_batch(job: FoundJob, ranks: list[int] | None) -> int:
    if not job.ledger() and (state := batch.state_of(job)):
        return fail(f"job {job.name} has no logs yet. Its state in Slurm is {state}.")
    if not tail.ranks_in(job.folder(), job.id) and (errors := batch.errors_of(job)):
        return fail(f"job {job.name} started no rank. It said:\n{errors}")
    return _of_ranks(job, ranks, lambda: False)


def _follow_batch(job: FoundJob, ranks: list[int] | None) -> int:
    """Shows each run of the job, from its wait in the queue through any requeues."""
    is_queued, shown = batch.QueueWatch(job), ""

    def goes_on() -> bool:
        now = job.ledger()
        return bool(now and now.run_id == shown and not now.closed and is_queued())

    while True:
        queued, own = is_queued(), job.ledger()
        if own and own.run_id != shown and tail.ranks_in(own.folder, job.id):
            shown = own.run_id
            _of_ranks(job, ranks, goes_on)
            if text := (stored.stored_report(job) or {}).get("text"):  # no terminal has shown it
                print(text, file=sys.stderr)
            is_queued.hasten()
        elif not queued:
            return 0 if shown else _of_batch(job, ranks)
        else:
            time.sleep(_POLL)
