"""Reads the command line of `rankrun submit`, checks what it can before the queue, and submits the job."""

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from rankrun._base import install, kernel
from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.submit import commands, in_job, waiting
from rankrun._cli.submit.flags import FLAGS, REFUSED, SYNTAX, check_ranges
from rankrun._cli.submit.folder import list_submitted
from rankrun._cli.submit.script import environment, script
from rankrun._cli.syntax import help_rows
from rankrun._model.options import flag
from rankrun._plan.check import check_program
from rankrun._records import registry
from rankrun._records.run_id import new_run_id
from rankrun._records.state import state_folder

_NOT_FOR_JOB = ("dry_run", "wait", "origin", "no_settings")  # each is one word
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
        return in_job.main(values, rest)
    if "env" in values:  # --wait may run for days, and ps would show the values to every user
        kernel.set_command_line(["rankrun", "submit", *_without_env_values(words)])
    command, cwd = parser.command_of(values, rest, {}), os.getcwd()
    check_program(command.program, command.options, cwd)
    if not values.get("dry_run") and not shutil.which("sbatch"):
        raise UsageError(
            "there is no sbatch here. Submit from a login node, or see the script with --dry-run."
        )
    try:
        folder = os.path.abspath(
            values.get("log_dir") or os.path.join(state_folder("submitted"), new_run_id())
        )
        name = "rankrun" if command.program.kind == "code" else os.path.basename(command.program.target)
        again = [sys.executable, install.PACKAGE, "submit", "--no-settings", "--in-job", folder]
        again += _words_for_job(words)
        text = script(values, command.options, name if name.isprintable() else "rankrun", cwd, folder, again)
        if values.get("dry_run"):
            print(text, end="")
            for value, place in command.origins.items():
                print(f"# {value}: from {place}")
            return 0
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied", folder)
    except OSError as error:
        raise UsageError(
            f"cannot write logs in {error.filename} ({error.strerror}). Give --log-dir a shared folder."
        ) from None
    return _submit(text, folder, " ".join(rest), command.options.env or {}, wait=bool(values.get("wait")))


def _check(values: dict[str, Any]) -> None:
    check_ranges(values)
    for key, why in REFUSED.items():
        if key in values:
            raise UsageError(f"{flag(key)} does not go with submit, {why}.")
    if values.get("log_dir") == os.devnull:
        raise UsageError("a submitted job needs a place for its output. Give --log-dir a folder.")


def _without_env_values(words: list[str]) -> list[str]:
    """Cuts each `--env NAME=VALUE` down to `--env NAME`. A value may be a secret."""
    hidden = list(words)
    for given, setting, index in SYNTAX.scan(words)[0]:
        if given.key == "env":
            hidden[index] = words[index].removesuffix(setting) + setting.partition("=")[0]
    return hidden


def _words_for_job(words: list[str]) -> list[str]:
    """Returns the words that the script calls rankrun with, which --dry-run and --wait must not change."""
    dropped = {index for given, _, index in SYNTAX.scan(words)[0] if given.key in _NOT_FOR_JOB}
    return [word for index, word in enumerate(_without_env_values(words)) if index not in dropped]


def _submit(text: str, folder: str, title: str, env: Mapping[str, str], *, wait: bool) -> int:
    follower = waiting.OutputFollower(folder)
    job_id, warning = commands.submit(text, environment(env))
    if warning:
        print(warning, file=sys.stderr)
    with contextlib.suppress(OSError):  # the job is submitted, whether or not it can be listed
        check = ["squeue", "-h", "-j", job_id, "-o", "%T"]
        registry.register(job_id, "slurm", title, check=check, cancel=["scancel", job_id], log_folder=folder)
        list_submitted(job_id, folder)
    print(f"Submitted job {job_id}. Logs: {folder}", file=sys.stderr if wait else sys.stdout, flush=True)
    if not wait:
        return 0
    try:
        return follower.follow(job_id)
    except KeyboardInterrupt:
        print(f"rankrun: job {job_id} goes on. To end it: rankrun stop {job_id}", file=sys.stderr)
        raise
