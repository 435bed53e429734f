"""Runs torchrun's command line, in which rankrun's own flags may stand too."""

import os
import sys
from collections.abc import Sequence

from rankrun._base.errors import StartError, UsageError
from rankrun._base.version import __version__
from rankrun._cli import parser, run
from rankrun._cli.explain import help_text
from rankrun._cli.flags import OWN
from rankrun._cli.syntax import Syntax
from rankrun.compat._torchrun import failures, settings


def as_function(args: Sequence[str] | None, *, legacy: bool) -> None:
    """With `legacy` it is the command line of torch.distributed.launch."""
    if command := _read(args, legacy):
        run_command(command)


def as_command(*, legacy: bool) -> int:
    """Has torchrun's exit status, but not its traceback."""
    try:
        command = _read(None, legacy)
        return 1 if command and run.run(command).report.exit_code else 0
    except (UsageError, StartError) as error:
        print(f"rankrun: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except (KeyboardInterrupt, BrokenPipeError):
        return 1


def run_command(command: parser.Command) -> list[int]:
    """Gives the ranks of this node, or raises torch's error."""
    error_files: dict[int, str] = {}
    failures.check(run.run(command, error_files), command.program.target, error_files)
    return sorted(error_files)


def with_local_rank(program: list[str], *, no_python: bool) -> list[str]:
    """Adds the argument that torch.distributed.launch gives a script unless it has --use-env."""
    if no_python:
        raise UsageError("--no-python would hand the command --local-rank=N. Add --use-env.")
    return [program[0], "--local-rank=${local_rank}", *program[1:]]


def _read(args: Sequence[str] | None, legacy: bool) -> parser.Command | None:
    """Gives None if the words only ask for something to be printed, as it then has been."""
    words = sys.argv[1:] if args is None else [os.fsdecode(word) for word in args]
    try:
        values, rest = Syntax("rankrun", exact=OWN, abbreviated=settings.AS_PARSED, runs_program=True).split(
            words
        )
        if values.get("help") or values.get("version"):
            print(help_text() if values.get("help") else f"rankrun {__version__}")
            return None
        parser.need_program(rest)
    except UsageError as error:
        print(f"rankrun: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if rest[1:2] == ["--"]:
        del rest[1]  # torchrun's parser swallows it
    values = parser.defaults(values, os.environ, settings.AS_PARSED) | values
    if legacy and not values.get("use_env"):
        rest = with_local_rank(rest, no_python=bool(values.get("no_python")))
    command = settings.command_of(values, rest)._replace(words=words)
    if not values.get("dry_run"):
        return command
    from rankrun._cli.job import dry_run

    print(dry_run(command))
    return None
