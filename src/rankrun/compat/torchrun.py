"""Stands in for torch.distributed.run and torch.distributed.launcher.api, as a module and as a command.

Unlike the rankrun command, it keeps torchrun's ways to report a failure, and stays on this machine
inside a Slurm allocation.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankrun._base.errors import UsageError
from rankrun.compat._torchrun import command_line, failures, settings
from rankrun.compat._torchrun.config import LaunchConfig, program_of, settings_of

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

__all__ = [
    "LaunchConfig",
    "elastic_launch",
    "get_args_parser",
    "main",
    "parse_args",
    "parse_min_max_nnodes",
    "run",
]


def main(args: Sequence[str] | None = None) -> None:
    """Run torchrun's command line, by default this process's own.

    A failed rank raises torch's ChildFailedError, and a signal its SignalException. Where torch is
    absent, or the job never started, the exception is rankrun.JobFailed. Words that cannot be
    parsed exit with 2, and values that cannot work raise ValueError.
    """
    command_line.as_function(args, legacy=False)


def get_args_parser() -> "ArgumentParser":
    """Build a parser with torchrun's flags and defaults, which the PET_ variables replace."""
    from rankrun.compat._torchrun import namespace

    return namespace.build_parser()


def parse_args(args: Sequence[str] | None) -> "Namespace":
    """Read torchrun's command line, for `run`."""
    return get_args_parser().parse_args(args)


def run(args: "Namespace") -> None:
    """Run the job that a namespace of `get_args_parser` describes. It raises as `main` does."""
    from rankrun.compat._torchrun import namespace

    given, program = namespace.read(args)
    if not getattr(args, "use_env", True):
        program = command_line.with_local_rank(program, no_python=bool(given.get("no_python")))
    command_line.run_command(settings.command_of(given, program))


def parse_min_max_nnodes(nnodes: str) -> tuple[int, int]:
    """Read N or MIN:MAX. More parts raise RuntimeError, and one that is no number ValueError."""
    if nnodes.count(":") > 1:
        raise RuntimeError(f"nnodes must be N or MIN:MAX, not {nnodes!r}.")
    least, colon, most = nnodes.partition(":")
    return int(least), int(most if colon else least)


class elastic_launch:
    """Runs a function or a command on this node's ranks when it is called, with the call's arguments.

    The call gives each of these ranks' value by its global rank, None for a command, or raises as `main`
    does. `config` may also be torch's own LaunchConfig. A `health_check_server` is left to the caller.
    """

    def __init__(
        self,
        config: LaunchConfig,
        entrypoint: Callable[..., Any] | str | None,
        health_check_server: object = None,
    ) -> None:
        self._config, self._entrypoint = config, entrypoint

    def __call__(self, *args: Any) -> dict[int, Any]:
        given, entrypoint = settings_of(self._config), self._entrypoint
        if not entrypoint and not callable(entrypoint):
            raise UsageError("elastic_launch needs an entrypoint: a function, or a command's name.")
        if not callable(entrypoint):
            kind, program = program_of(os.fsdecode(entrypoint), args)
            command = settings.command_of(given | kind, program, "PYTHON_EXEC")
            return dict.fromkeys(command_line.run_command(command))
        from rankrun.compat._torchrun import functions

        name = getattr(entrypoint, "__name__", type(entrypoint).__name__)
        error_files: dict[int, str] = {}
        command = settings.command_of(given, [name], "PYTHON_EXEC")
        outcome, values = functions.call(command, entrypoint, args, error_files)
        failures.check(outcome, name, error_files, recorded=True)
        return {rank: values.get(rank) for rank in sorted(error_files)}


if __name__ == "__main__":
    sys.exit(command_line.as_command(legacy=False))
