"""Runs the job inside its Slurm allocation, and puts it back in the queue if the time limit stops it."""

import os
import signal
import sys
from typing import Any

from rankrun._base.errors import StartError
from rankrun._cli import parser, run
from rankrun._cli.submit import commands
from rankrun._cli.submit.flags import SYNTAX
from rankrun._cli.submit.folder import of_task
from rankrun._cli.submit.freezing import shell
from rankrun._cli.submit.freezing.shims import python_files
from rankrun._cli.submit.freezing.snapshot import FrozenFiles
from rankrun._cli.submit.script import take_variables
from rankrun._environ.job_variables import FROZEN
from rankrun._model.report import Report
from rankrun._shipping.checkout import Checkout, CheckoutProbe
from rankrun._transport.table import FOR_ALLOCATION

_ADDED = ("in_job", "frozen", "checkout")  # by submit, ahead of the user's words


def main(values: dict[str, Any], rest: list[str], words: list[str]) -> int:
    """Runs the command line that the script has passed on, and returns the exit status."""
    values["log_dir"] = of_task(values["in_job"], _array_task())
    values["env"] = take_variables(values.get("env", ()))
    if "nnodes" in values:
        values.setdefault("via", FOR_ALLOCATION)  # not torchrun's way: one rankrun starts all nodes
    if _count() and values.pop("inject", None):
        _say("the job has been requeued, so no fault is injected.")
    added = max(index for flag, _, index in SYNTAX.scan(words)[0] if flag.key in _ADDED)
    command = parser.command_of(values, rest, {})._replace(words=["submit", *words[added + 1 :]])
    if "checkout" in values:
        CheckoutProbe.given = Checkout(*values["checkout"])
    if "frozen" in values:
        command = _as_submitted(command, values["frozen"])
    _bound(values["max_requeues"])
    report = run.run(command._replace(options=command.options._replace(submitted=True))).report
    _requeue_if_warned(report, values["max_requeues"])
    return report.exit_code


def _as_submitted(command: parser.Command, folder: str) -> parser.Command:
    """Has the ranks read the frozen code, and this process too, which checks the program."""
    try:
        frozen = FrozenFiles(folder)
        frozen.copy_edited_code()
        python_files.install(frozen)
        program, options = shell.frozen_command(command.program, frozen), command.options
        envfile = options.envfile and shell.frozen_script(os.path.abspath(options.envfile), frozen)
    except OSError as error:
        raise StartError(
            f"cannot use the code that was frozen in {folder} ({error.strerror}). "
            "Submit the job again, with a --log-dir that the nodes can write to."
        ) from None
    env = {**(options.env or {}), FROZEN: folder}
    return command._replace(program=program, options=options._replace(env=env, envfile=envfile, ship="never"))


def _bound(most: int) -> None:
    """Forbids a requeue on the last run. Slurm makes its own, after a preemption or a node's failure."""
    if 0 < most <= _count() and (job_id := _job_id()):
        commands.ask("scontrol", "update", f"JobId={job_id}", "Requeue=0")


def _requeue_if_warned(report: Report, most: int) -> None:
    """Requeues a job that was stopped by the warning of its time limit, `most` times at most."""
    job_id = _job_id()
    if not job_id or (report.status, report.exit_code) != ("interrupted", 128 + signal.SIGUSR1):
        return
    if _count() >= most:
        return _say(f"job {job_id} is not requeued: --max-requeues is {most}. Submit it again to go on.")
    # A cancelled job is no longer running, and scontrol would bring it back.
    state = (commands.states_of(job_id) or {}).get(_array_task(), commands.JobState("unknown to Slurm"))
    if state.name != "RUNNING":
        return _say(f"job {job_id} is not requeued, since it is {state.name}.")
    _say(f"requeueing job {job_id} ({_count() + 1} of {most}).")
    status, _, complaints = commands.ask("scontrol", "requeue", job_id)
    if status:
        _say(f"Slurm did not requeue it: {complaints}")


def _array_task() -> str:
    """Says which task of an array this job is. It is empty for a job that is no array."""
    return os.environ.get("SLURM_ARRAY_TASK_ID", "")


def _job_id() -> str | None:
    # One task has the array's own id, which to scontrol means every task.
    if task := _array_task():
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ.get("SLURM_JOB_ID")


def _count() -> int:
    """Counts the job's requeues so far."""
    text = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(text) if text.isdecimal() else 0


def _say(text: str) -> None:
    print(f"rankrun: {text}", file=sys.stderr, flush=True)
