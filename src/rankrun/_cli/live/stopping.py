"""Implements `rankrun stop`."""

import time
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.live import batch, finding, stored
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.live.printing import fail
from rankrun._observers.inspect import client
from rankrun._records import registry
from rankrun._records.detached import find_detached

_ENDING = ("running", "completing")
_SLURM_TIME = 300.0  # a node that does not answer keeps its job from ending


def stop(given: str | None, values: dict[str, Any]) -> int:
    jobs = [FoundJob(entry.id, entry) for entry in finding.leftovers_of(given)]
    jobs = jobs or [finding.settled(finding.named(given)) if given else finding.running()]
    return max([_stop(job, "force" in values) for job in jobs])


def _stop(job: FoundJob, force: bool) -> int:
    entry = batch.entry_of(job)
    if not entry or (job.is_batch and not batch.state_of(job)):
        return _unlisted(job)
    if problem := client.stop(entry, force):
        return fail(f"cannot stop {entry.id}: {problem}")
    began = time.monotonic()
    while job.is_batch and (state := registry.checked_state(entry)) in _ENDING:
        if (waited := time.monotonic() - began) > _SLURM_TIME:
            return fail(f"job {entry.id} is cancelled, but Slurm still has it as {state}.")
        time.sleep(0.2 + waited / 10)
    if find_detached(job.id):  # nobody else waits for its report
        finding.settled(job._replace(entry=None))
    print(f"Stopped {entry.kind} {entry.id}.")
    return 0


def _unlisted(job: FoundJob) -> int:
    if not job.is_batch and job.running_on():
        return fail(f"cannot stop {job.id}: it {job.whereabouts()}")
    if not (job.is_batch or find_detached(job.id) or stored.stored_report(job)):
        raise UsageError(f"job {job.id} is not running, and has left no report. Was its rankrun killed?")
    print(f"Job {job.name} has ended already.")
    return 0
