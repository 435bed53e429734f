"""Lets `rankrun fetch` take the id of a job that --on has started, whose outputs may have two ways to go."""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
from typing import IO, Any

from rankrun._base.errors import StartError, UsageError, working_folder
from rankrun._base.files import write_all
from rankrun._cli import fetch
from rankrun._cli.away.calling import Caller, errand_about
from rankrun._cli.live.finding import FoundJob, fits, leftovers_of, only
from rankrun._cli.live.stored import stored_report
from rankrun._records import registry
from rankrun._records.away import AwayJob, away_jobs
from rankrun._records.detached import DetachedJob, find_detached, prune_detached
from rankrun._shipping.root import project_root
from rankrun._shipping.waiting import waiting_copies


def main(words: list[str]) -> int:
    if not (job := meant_by(words)):
        return fetch.main(words)
    status = 0 if job.kept and not fetch.is_pending(job.key) else _gather(job)
    if fetch.is_pending(job.key):
        return fetch.main([job.key]) or status
    print(f"Nothing is waiting on {job.place} for {job.id}.")
    return status


def hand_in(key: str) -> int:
    """Answers `_gather` on the host. For a job that has ended it prints a line on how, and its console.

    The caller then asks no more, so that waits for the end of what the job has left running.
    """
    status = fetch_quietly(key)
    if (own := find_detached(key)) and not own.may_be_running() and not leftovers_of(key):
        write_all(1, f"{json.dumps([own.status(), stored_report(FoundJob(key, None))])}\n".encode())
        own.show(follow=False, to=1)
    return status


def _gather(job: AwayJob) -> int:
    """Has the host fetch from the job's nodes. The console and report are kept here, since it may go away."""
    with tempfile.TemporaryFile() as answer:

        def show(stream: int, data: bytes) -> None:
            write_all(answer.fileno() if stream == 1 else 2, data)

        status = Caller(job.place, job.route, show=show).call(errand_about(job, [])._replace(action="gather"))
        answer.seek(0)
        if line := answer.readline():
            ending, report = json.loads(line)
            with contextlib.suppress(OSError):  # the host still has them
                _keep(job, ending, report, answer)
    return status


def _keep(job: AwayJob, status: int | None, report: dict[str, Any] | None, console: IO[bytes]) -> None:
    if not (own := DetachedJob(job.id)).driver():  # both machines may have one home
        shutil.rmtree(own.path(), ignore_errors=True)
        output, errors = own.create(one_file=True)
        os.close(errors)
        with open(output, "wb") as file:
            shutil.copyfileobj(console, file)
        own.end(125 if status is None else status, report)
        driver = registry.entry_for(job.id, job.kind, job.command, None)
        own.begin(driver._replace(started=job.started, host=job.place))
        prune_detached()
    job._replace(over=True, kept=True).save()


def fetch_quietly(key: str) -> int:
    """Fetches whatever waits for this job, and leaves standard output to the job's own."""
    if not fetch.is_pending(key):
        return 0
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return fetch.main([key])
    except (StartError, UsageError) as error:
        print(f"rankrun: {error}", file=sys.stderr)
        return 125


def meant_by(words: list[str]) -> AwayJob | None:
    """Returns the job that the words of `fetch` mean, if --on has started it from here."""
    return None if len(words) > 1 else _named(words[0]) if words else _latest()


def _named(given: str) -> AwayJob | None:
    array, _, task = given.partition("_")  # all tasks of an array have one copy
    given, jobs = array if task.isdigit() else given, away_jobs()
    found = [job for job in jobs if given in (job.id, job.key)] or [
        job for job in jobs if fits(given, job.id)
    ]
    newest = {(job.place, job.id): job for job in found}  # a cluster gives a number again in the end
    lines = {f"{job.key}  (job {job.id} on {job.place})": job for job in newest.values()}
    return lines[only(given, list(lines), [], str)] if lines else None


def _latest() -> AwayJob | None:
    """Returns the job that `fetch` would take by itself, if --on has started that."""
    with contextlib.suppress(OSError):
        root = project_root(os.path.realpath(working_folder()))
        for copy in [copy for copy in waiting_copies() if copy.root == root][-1:]:
            return next((job for job in away_jobs() if job.key == copy.jobs[-1]), None)
    return None
