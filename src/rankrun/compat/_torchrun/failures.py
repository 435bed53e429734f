"""Raises for a failed job what torch's launcher would."""

import importlib.util
import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rankrun._cli.torchrun import errors
from rankrun._model.report import JobFailed, Report

if TYPE_CHECKING:
    from rankrun._driver.api import Outcome


def check(outcome: "Outcome", name: str, error_files: Mapping[int, str], *, recorded: bool = False) -> None:
    """Returns if the job has succeeded. With `recorded`, torch would have run the program under @record."""
    report = outcome.report
    if not report.exit_code:
        return
    if report.status == "error" or not importlib.util.find_spec("torch"):
        raise JobFailed(report, outcome.text)
    # The report has been printed, and torch's error repeats its traceback.
    cause = JobFailed(report, outcome.text.partition("\n")[0])
    if report.status == "interrupted":
        from torch.distributed.elastic.multiprocessing import SignalException

        number = signal.Signals(report.exit_code - 128)
        raise SignalException(f"Process {os.getpid()} got signal: {number.value}", number) from cause
    if not (failures := _failures(report, error_files, recorded)):
        raise JobFailed(report, outcome.text)
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    raise ChildFailedError(name, failures) from cause


def _failures(report: Report, error_files: Mapping[int, str], recorded: bool) -> dict[int, Any]:
    """Gives torch's records for the ranks that are to blame, and not for those that only lost their peers."""
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    failures: dict[int, Any] = {}
    ranks = {rank.rank: rank for rank in report.ranks}
    for cause in report.causes:
        for rank in filter(None, map(ranks.get, cause.ranks)):
            file = error_files.get(rank.rank, "")
            file = file if errors.read(file) else ""
            failure = ProcessFailure(rank.local_rank, rank.pid or 0, errors.exit_code(rank), file)
            if not file and cause.kind != "exception":  # only an exception's traceback ends in its message
                failure.message = f"{cause.message}\n{cause.traceback}".strip()
            elif not file and recorded:
                failure.error_file_data = errors.describe(cause)
                failure.message = failure.error_file_data["message"]
            elif not file:
                failure.message = cause.traceback
            # torch takes the earliest for the root cause.
            failure.timestamp = max(failure.timestamp, next(iter(failures.values()), failure).timestamp)
            failures[rank.rank] = failure
    return failures
