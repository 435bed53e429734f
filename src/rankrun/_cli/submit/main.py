"""rankrun submit."""

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.flags import Flag
from rankrun._cli.submit import commands, in_job, waiting
from rankrun._cli.submit.folder import list_submitted
from rankrun._cli.submit.script import environment, script
from rankrun._plan import warmth
from rankrun._records import registry
from rankrun._records.run_id import new_run_id
from rankrun._records.state import state_folder

_FLAGS = (
    Flag("--nodes", "N", "nodes to ask for", int, short="-N"),
    Flag("--gpus-per-node", "N", "GPUs on each node; by default each gets one rank", int),
    Flag("--gpus", "N", "GPUs in all; likewise", int),
    Flag("--time", "T", "Slurm's time limit, such as 30 (minutes) or 12:00:00"),
    Flag("--partition", "NAME", "Slurm's partition", short="-p"),
    Flag("--job-name", "NAME", "as squeue shows it"),
    Flag("--sbatch", "OPTION", "any other option of sbatch, as in --sbatch=--mem=64G", repeats=True),
    Flag("--warn-before", "S", "seconds before the limit at which preempted() turns true", float),
    Flag("--max-requeues", "K", "how often the job may be put back in the queue (10)", int),
    Flag("--wait", "", "follow the output, and exit as the job does"),
    Flag("--dry-run", "", "print the script, and submit nothing"),
    Flag("--in-job", "FOLDER"),  # how the script calls back
)
_HELP = """\
usage: rankrun submit [options] [rankrun's options] script.py [args...]

Runs the same command line as a Slurm batch job, and prints its id and log folder.

options:
"""


def main(words: list[str]) -> int:
    values, rest = parser.split(words, _FLAGS)
    if values.get("help"):
        rows = (f"  {flag.name + ' ' + flag.metavar:<19} {flag.help}" for flag in _FLAGS if flag.help)
        print(_HELP + "\n".join(rows))
        return 0
    values.setdefault("max_requeues", 10)
    _check(values)
    if "in_job" in values:
        return in_job.main(values, rest)
    if "env" in values:
        words = _hide_values(words, rest)
    command, cwd = parser.command_of(values, rest, {}), os.getcwd()
    warmth.check_program(command.program, command.options, cwd)
    if not values.get("dry_run") and not shutil.which("sbatch"):
        raise UsageError(
            "there is no sbatch here. Submit from a login node, or see the script with --dry-run."
        )
    try:
        folder = os.path.abspath(
            values.get("log_dir") or os.path.join(state_folder("submitted"), new_run_id())
        )
        name = "rankrun" if command.program.kind == "code" else os.path.basename(command.program.target)
        again = [sys.executable, "-m", "rankrun", "submit", "--in-job", folder, *_own_words(words, rest)]
        text = script(values, command.options, name if name.isprintable() else "rankrun", cwd, folder, again)
        if values.get("dry_run"):
            print(text, end="")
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
    for key, lowest in (
        ("nodes", 1),
        ("gpus", 0),
        ("gpus_per_node", 0),
        ("max_requeues", 0),
        ("warn_before", 0),
    ):
        if not lowest <= values.get(key, lowest) <= 65535:
            raise UsageError(f"--{key.replace('_', '-')} must be from {lowest} to 65535, not {values[key]}.")
    for key in ("hosts", "hostfile", "node_rank", "keep_warm"):
        if key in values:
            raise UsageError(
                f"--{key.replace('_', '-')} does not go with submit, where Slurm chooses the nodes."
            )
    if values.get("log_dir") == os.devnull:
        raise UsageError("a submitted job needs a place for its output. Give --log-dir a folder.")


def _hide_values(words: list[str], rest: list[str]) -> list[str]:
    """The words with only the names that --env gives. From now on ps shows those too."""
    from rankrun._base import kernel

    hidden = list(words)
    for index, word in enumerate(words[: len(words) - len(rest)]):
        if word.partition("=")[0] == "--env" and _is_complete(words[:index]):
            if word == "--env":
                hidden[index + 1] = words[index + 1].partition("=")[0]
            else:
                hidden[index] = "=".join(word.split("=")[:2])
    kernel.set_command_line([*sys.orig_argv[: -len(words)], *hidden])
    return hidden


def _own_words(words: list[str], rest: list[str]) -> list[str]:
    """So that the script reads the same with and without these."""
    flags = words[: len(words) - len(rest)]
    switches = [index for index, word in enumerate(flags) if word in ("--dry-run", "--dry_run", "--wait")]
    # After a flag that takes a value, such a word is that value.
    dropped = {index for index in switches if _is_complete(flags[:index])}
    return [word for index, word in enumerate(words) if index not in dropped]


def _is_complete(flags: list[str]) -> bool:
    try:
        parser.split(flags, _FLAGS)
    except UsageError:
        return False
    return True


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
