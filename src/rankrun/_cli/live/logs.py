"""Implements `rankrun logs`."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rankrun._cli.live import batch, finding, outcomes, stored
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail, say
from rankrun._observers.inspect.client import RANKRUNS
from rankrun._records import history, merging, registry, tail
from rankrun._records.detached import find_detached

_POLL = 0.1


def show(given: str | None, values: dict[str, Any]) -> int:
    if given:
        job = finding.named(given)
    elif any(entry.kind in RANKRUNS for entry in registry.entries()):
        job = finding.running(*RANKRUNS)
    else:
        job = finding.last()
    ranks, follow, merges = values.get("rank"), "follow" in values, "merge" in values
    if not (ranks or merges) and (detached := find_detached(job.id)):
        detached.show(follow=follow)  # which has the failure
        _tell_if_killed(job)
        return 0
    printer = _LogPrinter(ranks, merges)
    if not job.is_batch:
        return printer.show(job, lambda: follow and bool(job.running_on()))
    statuses = []
    for task in batch.tasks_of(job) or [job]:
        if task != job:
            say(f"task {task.task} ({task.name}):")
        statuses.append(printer.follow_batch(task) if follow else printer.show_batch(task))
    return max(statuses)


def _tell_if_killed(job: FoundJob) -> None:
    if not job.running_on() and stored.was_killed(job):
        fail(f"job {job.id} has left no report. Was its rankrun killed?")


class _LogPrinter(NamedTuple):
    ranks: list[int] | None
    merges: bool

    def show(self, job: FoundJob, goes_on: Callable[[], bool]) -> int:
        """Prints the logs, and then how the job ended, if it has and there is something to say."""
        status = self._of_ranks(job, goes_on)
        if report := stored.stored_report(job):
            if words := outcomes.closing_words(job.name, report):
                print(words, file=sys.stderr)
        elif not job.is_batch:
            _tell_if_killed(job)
        return status

    def _of_ranks(self, job: FoundJob, goes_on: Callable[[], bool]) -> int:
        folder, out = job.folder(), sys.stdout.buffer
        while not (existing := tail.ranks_in(folder, job.id)):
            if not goes_on() and not tail.ranks_in(folder, job.id):
                return fail(f"job {job.name} has no logs in {os.path.realpath(folder)}.")
            time.sleep(_POLL)
        ranks = finding.chosen_ranks(self.ranks, existing, job.name)
        if self.merges and (goes_on() or merging.is_possible(folder, job.id)):
            merging.show(folder, job.id, self.ranks, out, goes_on)
            return 0
        if self.merges:
            fail(f"job {job.name} has no record of when its lines came, so its ranks are shown in turn.")
        tail.show(folder, job.id, ranks, out, label=len(ranks) > 1, running=goes_on)
        return 0

    def show_batch(self, job: FoundJob) -> int:
        if not job.ledger() and (state := batch.state_of(job)):
            return fail(f"job {job.name} has no logs yet. Its state in Slurm is {state}.")
        has_run = job.name in history.batch_runs() and not job.ledger()  # and its logs are gone
        if not (has_run or tail.ranks_in(job.folder(), job.id)) and (sign := batch.last_sign(job)):
            return fail(f"job {job.name} started no rank. {sign}")
        return self.show(job, lambda: False)

    def follow_batch(self, job: FoundJob) -> int:
        """Shows each run of the job, from its wait in the queue through any requeues."""
        is_queued, shown = batch.QueueWatch(job), ""

        def goes_on() -> bool:
            now = job.ledger()
            return bool(now and now.run_id == shown and not now.closed and is_queued())

        while True:
            queued, own = is_queued(), job.ledger()
            if own and own.run_id != shown and tail.ranks_in(own.folder, job.id):
                shown = own.run_id
                self.show(job, goes_on)
                is_queued.hasten()
            elif not queued:
                return 0 if shown else self.show_batch(job)
            else:
                time.sleep(_POLL)
