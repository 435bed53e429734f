"""Lays out the folder of a submitted job, lists it for `rankrun logs`, and deletes those of old jobs."""

import contextlib
import json
import os
import re
import shutil

from rankrun._cli.submit import commands
from rankrun._records import registry
from rankrun._records.ledger import REPORT, is_folder, ledgers_in, names_in, report_of
from rankrun._records.pruning import KEPT_JOBS, is_quiet
from rankrun._records.run_id import RUN_ID
from rankrun._records.state import state_folder

_OUTPUT = re.compile(r"slurm(?:-(\d+))?\.(?:out|err)")
UNSEEN = "It left no output in {}. If its nodes cannot write there, give --log-dir a folder that they share."
_LONGEST_QUEUE = 60 * 86400.0  # after which a folder that nothing has touched counts as abandoned


def outputs(task: str = "") -> tuple[str, str]:
    """Names the files for standard output and error. They lie at the top, since Slurm makes no folders."""
    stem = f"slurm-{task}" if task else "slurm"
    return f"{stem}.out", f"{stem}.err"


def of_task(folder: str, task: str) -> str:
    """Returns the folder of a task's logs and report."""
    return os.path.join(folder, f"task-{task}") if task else folder


def tasks_with_output(folder: str) -> list[str]:
    """Lists the tasks that have started, in order. A job that is no array is the task with no name."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted({match[1] or "" for match in map(_OUTPUT.fullmatch, names) if match}, key=order)


def order(task: str) -> int:
    """Gives the key that sorts tasks."""
    return int(task or -1)


def list_submitted(job_id: str, folder: str) -> None:
    """Makes a batch job's folder known by Slurm's id, and prunes those of earlier ones. Raises OSError."""
    jobs = state_folder("jobs")
    _prune(state_folder("submitted"), jobs)
    for name in filter(str.isdigit, os.listdir(jobs)):
        if name == job_id or not os.path.exists(os.path.join(jobs, name)):
            with contextlib.suppress(FileNotFoundError):  # another submit was quicker
                os.unlink(os.path.join(jobs, name))
    os.symlink(folder, os.path.join(jobs, job_id))


def _prune(submitted: str, jobs: str) -> None:
    """Deletes the oldest folders. Slurm is asked first, since it may run a job again after its report."""
    names = list(filter(RUN_ID.fullmatch, names_in(submitted)))[:-KEPT_JOBS]
    paths = [os.path.realpath(os.path.join(submitted, name)) for name in names]
    ids = {os.path.realpath(os.path.join(jobs, id)): id for id in names_in(jobs) if id.isdigit()}
    # This Slurm does not know the jobs of another cluster that shares the folder.
    old = [path for path in paths if (path in ids and _is_final(path)) or is_quiet(path, _LONGEST_QUEUE)]
    if old and (queued := commands.queued()) is not None:
        in_use = registry.folders_in_use()
        for path in old:
            if ids.get(path) not in queued and path not in in_use and not _any_running(path):
                with contextlib.suppress(OSError):
                    shutil.rmtree(path)


def _places(path: str) -> list[str]:
    """Lists the folder and those inside it, of which each task of an array has one."""
    inner = (os.path.join(path, name) for name in names_in(path))
    return [path, *filter(is_folder, inner)]


def _any_running(path: str) -> bool:
    return any(ledger.may_be_running() for place in _places(path) for ledger in ledgers_in(place))


def _is_final(path: str) -> bool:
    """Tells whether the folder has reports, and none of an ending that a requeue follows."""
    statuses = set()
    for place in _places(path):
        report = report_of(place) or os.path.join(place, REPORT)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError), open(report, "rb") as file:
            statuses.add(json.load(file)["status"])
    return bool(statuses) and statuses.isdisjoint(("interrupted", "error"))
