"""`rankrun fetch`: brings back what a job's ranks wrote in the nodes' copies of the project."""

import contextlib
import os
import sys

from rankrun._base.errors import UsageError, working_folder
from rankrun._base.text import some_of
from rankrun._cli.signals import Signals
from rankrun._cli.syntax import HELP, Syntax
from rankrun._driver.api import JobSpec, RankPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._model.program import Program
from rankrun._shipping.root import project_root
from rankrun._shipping.waiting import WaitingCopy, waiting_copies

_HELP = """\
usage: rankrun fetch [JOB]

Brings back what the ranks of JOB wrote in the nodes' copies of the project, after --no-fetch or a broken
transfer. Without JOB it takes this project's latest job that has left something."""


def main(words: list[str]) -> int:
    values, rest = Syntax("rankrun fetch", exact=(HELP,), abbreviated=(), runs_program=False).split(words)
    if values.get("help"):
        print(_HELP)
        return 0
    if len(rest) > 1:
        raise UsageError("fetch takes one job's id, or none.")
    copies, others = _chosen(rest[0] if rest else None)
    if not copies:
        print("Nothing is waiting on a node" + (f" for {rest[0]}." if rest else " for this project."))
    status = _fetch(copies) if copies else 0
    if others and not rest:
        print(f"More is waiting for {some_of(others)}. Name one of those to fetch it.")
    return status


def is_pending(job: str) -> bool:
    return any(job in copy.jobs for copy in _waiting())


def _waiting() -> list[WaitingCopy]:
    with contextlib.suppress(OSError):
        return waiting_copies()
    return []


def _chosen(job: str | None) -> tuple[list[WaitingCopy], list[str]]:
    """Gives the copies that the job has left, and the project's other jobs that have left some."""
    copies = _waiting()
    if job is None:
        root = project_root(working_folder())
        copies = [copy for copy in copies if copy.root == root]
        jobs = {copy.jobs[-1] for copy in copies[-1:]}
    else:
        jobs = {one for copy in copies for one in copy.jobs if one.startswith(job)}
        jobs = {job} if job in jobs else jobs
    if len(jobs) > 1:
        raise UsageError(f"{job} could be {some_of(sorted(jobs))}. Give more of the id.")
    if job and not jobs and not _is_known(job):
        listed = some_of(sorted({copy.jobs[-1] for copy in copies})) if copies else ""
        raise UsageError(
            f"there is no job {job} with files on nodes. "
            + (f"There is {listed}." if listed else "Check the id.")
        )
    chosen = [copy for copy in copies if jobs.intersection(copy.jobs)]
    others = {copy.jobs[-1] for copy in copies if copy not in chosen}
    return sorted(chosen, key=lambda copy: copy.place), sorted(others)


def _is_known(job: str) -> bool:
    from rankrun._records.state import state_folder

    with contextlib.suppress(OSError):
        return any(name.startswith(job) for name in os.listdir(state_folder("jobs")))
    return False


def _fetch(copies: list[WaitingCopy]) -> int:
    first = copies[0]
    if not os.path.isdir(first.root):
        raise UsageError(
            f"the project's folder, {first.root}, is gone. Make it again, and the files go there."
        )
    cwd = first.cwd if os.path.isdir(first.cwd) else first.root
    os.chdir(cwd)  # the options' paths count from there
    plan = Plan(first.via, "the job went that way", numbered((copy.way_back, 1, ()) for copy in copies))
    options = Options(**first.options)
    spec = JobSpec(Program("code", "", []), options, plan, None, [], keep_logs=False, cwd=cwd, fetches=copies)
    with Signals((), submitted=False) as signals, RankPool() as pool:
        outcome = pool.run(spec, follow=signals.give_to)
    if outcome.fetched:
        print(f"Fetched into {first.root}: {some_of(outcome.fetched)}")
    elif not outcome.report.exit_code:
        print("The nodes have nothing new.")
    for cause in outcome.report.causes:
        print(f"rankrun: {cause.message}", file=sys.stderr)
    return outcome.report.exit_code
