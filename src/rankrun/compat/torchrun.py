"""Stands in for torch.distributed.run: `python -m rankrun.compat.torchrun`, or `main(args)`.

Unlike the rankrun command, it keeps torchrun's ways to report a failure, and stays on this machine
inside a Slurm allocation.
"""

import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rankrun._base.errors import StartError, UsageError
from rankrun._base.version import __version__
from rankrun._cli import parser, run
from rankrun._cli.explain import help_text
from rankrun._cli.torchrun import errors
from rankrun._model.report import JobFailed, Report

__all__ = ["main"]

_Rewrite = Callable[[dict[str, Any], list[str]], list[str]]  # from the flags and the program's words


def main(args: Sequence[str] | None = None) -> None:
    """Run torchrun's command line, by default this process's own.

    A failed rank raises torch's ChildFailedError, and a signal its SignalException. Where torch is
    absent, or the job never started, the exception is rankrun.JobFailed. Words that cannot be
    parsed exit with 2, and values that cannot work raise ValueError.
    """
    _call(args, lambda values, rest: rest)


def _call(args: Sequence[str] | None, rewrite: _Rewrite) -> None:
    error_files: dict[int, str] = {}
    failure, name = _run(args, rewrite, error_files)
    if failure is None:
        return
    report = failure.report
    if not importlib.util.find_spec("torch"):
        raise failure
    if report.status == "interrupted":
        from torch.distributed.elastic.multiprocessing import SignalException

        number = signal.Signals(report.exit_code - 128)
        raise SignalException(f"Process {os.getpid()} got signal: {number.value}", number) from failure
    if report.status == "error" or not (failures := _failures(report, error_files)):
        raise failure
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    raise ChildFailedError(name, failures) from failure


def _command(rewrite: _Rewrite) -> int:
    """Runs as a command, with torchrun's exit status but without its traceback."""
    try:
        return 1 if _run(None, rewrite, {})[0] else 0
    except (UsageError, StartError) as error:
        print(f"rankrun: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except (KeyboardInterrupt, BrokenPipeError):
        return 1


def _run(
    args: Sequence[str] | None, rewrite: _Rewrite, error_files: dict[int, str]
) -> tuple[JobFailed | None, str]:
    """Gives the failure, if there is one, and the program's name."""
    try:
        words = sys.argv[1:] if args is None else [os.fsdecode(word) for word in args]
        values, rest = parser.split(words)
        if values.get("help") or values.get("version"):
            print(help_text() if values.get("help") else f"rankrun {__version__}")
            return None, ""
        parser.need_program(rest)
    except UsageError as error:
        print(f"rankrun: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if rest[1:2] == ["--"]:
        del rest[1]  # torchrun's parser swallows it
    values = {**parser.defaults(values, os.environ), **values}
    if not values.keys() & {"n", "hosts", "hostfile", "via"}:
        values.setdefault("nnodes", "1")
    command = parser.command_of(values, rewrite(values, rest), os.environ)._replace(words=words)
    if values.get("dry_run"):
        from rankrun._cli.job import dry_run

        print(dry_run(command))
        return None, ""
    outcome = run.run(command, error_files)
    return JobFailed(outcome.report, outcome.text) if outcome.report.exit_code else None, rest[0]


def _failures(report: Report, error_files: dict[int, str]) -> dict[int, Any]:
    """Gives torch's records for the ranks that are to blame, and not for those that only lost their peers."""
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    failures: dict[int, Any] = {}
    ranks = {rank.rank: rank for rank in report.ranks}
    for cause in report.causes:
        for rank in filter(None, map(ranks.get, cause.ranks)):
            file = error_files.get(rank.rank, "")
            file = file if errors.read(file) else ""
            failure = ProcessFailure(rank.local_rank, rank.pid or 0, errors.exit_code(rank), file)
            if not file:
                is_whole = cause.kind == "exception"  # only its traceback ends in its message
                failure.message = (
                    cause.traceback if is_whole else f"{cause.message}\n{cause.traceback}".strip()
                )
            # torch takes the earliest for the root cause.
            failure.timestamp = max(failure.timestamp, next(iter(failures.values()), failure).timestamp)
            failures[rank.rank] = failure
    return failures


if __name__ == "__main__":
    sys.exit(_command(lambda values, rest: rest))
