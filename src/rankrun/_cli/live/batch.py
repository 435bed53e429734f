"""Reaches a submitted job from the login node, through Slurm alone.

Its rankrun answers only on its own node, so a command is run there as one more step of the job.
"""

import os
import sys
import time

from rankrun._base import install
from rankrun._base.errors import UsageError
from rankrun._cli.live.finding import FoundJob
from rankrun._cli.submit import commands
from rankrun._cli.submit.folder import UNSEEN, of_task, order, outputs, tasks_with_output
from rankrun._records import history, registry
from rankrun._records.ledger import ledgers_in

_LONGEST_PAUSE = 15.0  # between questions to the controller, which a whole site shares
_ERRORS_SHOWN = 4000


def state_of(job: FoundJob) -> str:
    """Returns Slurm's state for the job or task, in lower case. It is empty once that is over."""
    if not job.entry:
        return ""
    return registry.checked_state(_narrowed(job, job.entry))


def state_of_one(job: FoundJob) -> str:
    """Does as `state_of`, for a command that cannot take a whole array. Raises UsageError."""
    if (state := state_of(job)) and (tasks := tasks_of(job)):
        raise UsageError(f"job {job.id} is an array. Name one task, such as {tasks[0].name}.")
    return state


def entry_of(job: FoundJob) -> registry.RegistryEntry | None:
    """Returns an entry whose commands concern only the task that was named."""
    return job.entry and _narrowed(job, job.entry)


def _narrowed(job: FoundJob, entry: registry.RegistryEntry) -> registry.RegistryEntry:
    check, cancel = (
        [job.name if word == job.id else word for word in one] for one in (entry.check, entry.cancel)
    )
    return entry._replace(id=job.name, check=check, cancel=cancel)


def task_states(job: FoundJob) -> dict[str, str]:
    """Returns the state of each task that Slurm still knows, if this is a whole array."""
    is_asked = job.entry and job.entry.log_folder and not job.task
    states = (commands.states_of(job.id) if is_asked else None) or {}
    return {task: states[task].name.lower() for task in sorted(states, key=order) if task}


def tasks_of(job: FoundJob) -> list[FoundJob]:
    """Lists the tasks, if this is a whole array."""
    if job.task or not job.is_batch:
        return []
    return [job._replace(task=task) for task in sorted({*_started(job), *task_states(job)}, key=order)]


def _started(job: FoundJob) -> list[str]:
    """Lists the tasks that have started. Another array may have used the folder, or it may be gone."""
    top = job.top()
    tasks = filter(None, tasks_with_output(top))
    own = [task for task in tasks if job._replace(task=task).ledger() or not ledgers_in(of_task(top, task))]
    return own + [name.partition("_")[2] for name in history.batch_runs() if name.startswith(f"{job.id}_")]


def errors_of(job: FoundJob) -> str:
    """Returns the end of what the job has written to standard error, where a failed start is explained."""
    try:
        with open(os.path.join(job.top(), outputs(job.task)[1]), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _ERRORS_SHOWN))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def last_sign(job: FoundJob) -> str:
    """Says what is known of a job that has ended with no report. It may be nothing."""
    if errors := errors_of(job):
        return f"It said:\n{errors}"
    if not os.path.isdir(job.top()):
        return f"Its folder, {job.top()}, is gone."
    known = commands.states_of(job.id) or {}
    state = known.get(job.task) if job.task else next(iter(known.values()), None)
    ending = f"Its state in Slurm is {state.name.lower()}. " if state else ""
    if job.task in tasks_with_output(job.top()):
        return ending.strip()
    if state and state.name == "CANCELLED":
        return "It was cancelled, and had printed nothing."
    return ending + UNSEEN.format(job.top())


def run_beside(job: FoundJob, words: list[str], timeout: int) -> tuple[int, str, str] | None:
    """Runs a subcommand on the job's rankrun, and returns its status and output. None if none runs now."""
    if not (step := step_beside(job, words, timeout)):
        return None
    status, answer, complaints = commands.ask(*step[0], env=step[1], timeout=timeout)
    return status, answer, own_words(complaints)


def step_beside(job: FoundJob, words: list[str], timeout: int) -> tuple[list[str], dict[str, str]] | None:
    """Returns the command and the variables with which `run_beside` does that."""
    own = job.ledger()
    if not own or own.closed or not (author := own.author()):
        return None
    _, node, _ = commands.ask("squeue", "-h", "-t", "running", "-j", job.name, "-o", "%B", timeout=timeout)
    if not node:
        return None
    step = f"--jobid={author.batch} --overlap --nodes=1 --ntasks=1 --nodelist={node} --job-name=rankrun-look"
    step += " --cpus-per-task=1 --mem=0 --gres=none --mpi=none --input=none --chdir=/ --export=ALL --quiet"
    # The variables of an allocation around this command would count as options.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SLURM_", "SRUN_")) or name.startswith("SLURM_CONF")
    }
    return ["srun", *step.split(), sys.executable, install.PACKAGE, *words, own.run_id], env


def own_words(complaints: str) -> str:
    """Leaves out srun's lines, unless there are no others."""
    return "\n".join(line for line in complaints.splitlines() if not line.startswith("srun: ")) or complaints


class QueueWatch:
    """Tells whether Slurm still has a job, and asks ever less often."""

    def __init__(self, job: FoundJob) -> None:
        self._job, self._queued = job, True
        self.hasten()

    def hasten(self) -> None:
        """Asks often again, since a change is near."""
        self._began = self._next = time.monotonic()

    def __call__(self) -> bool:
        if self._queued and (now := time.monotonic()) >= self._next:
            self._queued = bool(state_of(self._job))
            self._next = time.monotonic() + min(0.2 + (now - self._began) / 10, _LONGEST_PAUSE)
        return self._queued
