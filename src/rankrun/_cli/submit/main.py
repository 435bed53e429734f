"""Reads the command line of `rankrun submit`, checks what it can before the queue, and submits the job."""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from rankrun._base import install, kernel
from rankrun._base.errors import UsageError
from rankrun._base.hiding import command_line, without_env_values
from rankrun._cli import parser
from rankrun._cli.submit import commands, in_job, waiting
from rankrun._cli.submit.flags import FLAGS, REFUSED, SYNTAX, check_ranges
from rankrun._cli.submit.folder import list_submitted
from rankrun._cli.submit.request import make_request
from rankrun._cli.submit.script import environment, script
from rankrun._cli.syntax import help_rows
from rankrun._model.options import flag
from rankrun._model.report import JobRecord
from rankrun._plan.check import check_program
from rankrun._records import history, registry
from rankrun._records.run_id import new_run_id
from rankrun._records.state import state_folder
from rankrun._shipping.checkout import CheckoutProbe

_NOT_FOR_JOB = ("dry_run", "wait", "origin", "no_settings")  # each is one word
_GIT_TIME = 1.0  # beyond the time that freezing takes
_HELP = """\
usage: rankrun submit [options] [rankrun's options] script.py [args...]

Runs the same command line as a Slurm batch job, and prints its id and log folder.

options:
"""


def main(words: list[str]) -> int:
    values, rest = SYNTAX.split(words)
    if values.get("help"):
        print(_HELP + help_rows(FLAGS))
        return 0
    values.setdefault("max_requeues", 10)
    _check(values)
    if "in_job" in values:
        return in_job.main(values, rest, words)
    if "env" in values:  # --wait may run for days, and ps would show the values to every user
        kernel.set_command_line(["rankrun", "submit", *without_env_values(words)])
    command, cwd = parser.command_of(values, rest, {}), os.getcwd()
    check_program(command.program, command.options, cwd)
    if not values.get("dry_run") and not shutil.which("sbatch"):
        raise UsageError(
            "there is no sbatch here. Submit from a login node, or see the script with --dry-run."
        )
    folder = _log_folder(values)
    name = "rankrun" if command.program.kind == "code" else os.path.basename(command.program.target)
    request = make_request(values, command.options, name if name.isprintable() else "rankrun", folder)
    again = [sys.executable, install.PACKAGE, "submit", "--no-settings", "--in-job", folder]
    if values.get("dry_run"):
        print(script(request, command.options, cwd, [*again, *_words_for_job(words)]), end="")
        print("# Only rankrun submit freezes the code. Given to sbatch, this runs it as it then is.")
        for value, place in command.origins.items():
            print(f"# {value}: from {place}")
        return 0
    follower = waiting.OutputFollower(folder)
    freezes = values.get("freeze", True)
    with (
        contextlib.closing(CheckoutProbe(cwd if freezes else None)) as probe,
        _snapshot(command, cwd, folder) if freezes else contextlib.nullcontext() as frozen,
    ):
        again += ["--frozen", frozen] if frozen else []
        if frozen or probe.given:  # otherwise the job asks git itself, as it starts
            again += ["--checkout", json.dumps(probe.close(_GIT_TIME))]
        text = script(request, command.options, cwd, [*again, *_words_for_job(words)])
        job_id, warning = commands.submit(text, request.words, environment(command.options.env or {}))
    if warning:
        print(warning, file=sys.stderr)
    variables = {**os.environ, **(command.options.env or {})}
    typed = command_line(["rankrun", "submit", *_words_for_job(words)], variables, name)
    _record(JobRecord(job_id, typed, cwd, time.time()), " ".join(rest), folder, frozen)
    stream = sys.stderr if values.get("wait") else sys.stdout
    print(f"Submitted job {job_id}. Logs: {folder}", file=stream, flush=True)
    try:
        return follower.follow(job_id) if values.get("wait") else 0
    except KeyboardInterrupt:
        print(f"rankrun: job {job_id} goes on. To end it: rankrun stop {job_id}", file=sys.stderr)
        raise


def _log_folder(values: dict[str, Any]) -> str:
    try:
        folder = os.path.abspath(
            values.get("log_dir") or os.path.join(state_folder("submitted"), new_run_id())
        )
        if not values.get("dry_run"):
            os.makedirs(folder, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "Permission denied", folder)
    except OSError as error:
        raise UsageError(
            f"cannot write logs in {error.filename} ({error.strerror}). Give --log-dir a shared folder."
        ) from None
    return str(folder)


@contextlib.contextmanager
def _snapshot(command: parser.Command, cwd: str, log_folder: str) -> Iterator[str]:
    """Freezes the code, and gives the snapshot's folder, which is deleted again if Slurm refuses the job."""
    from rankrun._cli.submit.freezing import choosing, packing

    try:
        chosen = choosing.choose(command.program, command.options.envfile, cwd)
        folder = packing.pack(chosen, log_folder)
    except OSError as error:
        raise UsageError(
            f"cannot freeze the code in {error.filename or log_folder} ({error.strerror}). "
            "Give another --log-dir, or --no-freeze."
        ) from None
    for note in chosen.notes:
        print(f"rankrun: {note}", file=sys.stderr)
    try:
        yield folder
    except commands.JobRefused:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _record(job: JobRecord, title: str, folder: str, frozen: str | None) -> None:
    """Lists the job, and prunes earlier ones. It is submitted whether or not that works."""
    job_id = job.id
    with contextlib.suppress(OSError):
        check = ["squeue", "-h", "-j", job_id, "-o", "%T"]
        registry.register(job_id, "slurm", title, check=check, cancel=["scancel", job_id], log_folder=folder)
        list_submitted(job_id, folder)
        history.begin(job)
    if frozen:
        from rankrun._cli.submit.freezing import packing

        with contextlib.suppress(OSError):
            packing.hand_over(frozen, job_id)


def _check(values: dict[str, Any]) -> None:
    check_ranges(values)
    for key, why in REFUSED.items():
        if key in values:
            raise UsageError(f"{flag(key)} does not go with submit, {why}.")
    if values.get("ship") == "always" and values.get("freeze", True):
        raise UsageError("--ship always copies the code as it is when the job starts. Add --no-freeze.")
    if values.get("log_dir") == os.devnull:
        raise UsageError("a submitted job needs a place for its output. Give --log-dir a folder.")


def _words_for_job(words: list[str]) -> list[str]:
    """Returns the words that the script calls rankrun with, which --dry-run and --wait must not change."""
    given, rest = SYNTAX.scan(words)
    dropped = {index for one, _, index in given if one.key in _NOT_FOR_JOB}
    own = without_env_values(words[: len(words) - len(rest)])  # the program may have an --env of its own
    return [word for index, word in enumerate([*own, *rest]) if index not in dropped]
