"""Reads and passes on torchrun's error files, which @record writes and schedulers read."""

import json
import sys
import time
from collections.abc import Mapping
from typing import Any

from rankrun._model.report import Cause, RankReport, Report


def exit_code(rank: RankReport) -> int:
    """Gives the code as torchrun does, where a signal counts as minus its number."""
    return -rank.signal if rank.signal else 1 if rank.exit_code is None else rank.exit_code


def read(file: str) -> dict[str, Any] | None:
    """Gives the file's content, or None if it is missing or not in a form that torch can read."""
    try:
        with open(file, "rb") as opened:
            content: dict[str, Any] = json.load(opened)
        message = content["message"]
        int(content.get("timestamp", 0) if isinstance(message, str) else message["extraInfo"]["timestamp"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    return content


def pass_on(report: Report, error_files: Mapping[int, str], target: str) -> None:
    """Puts the root cause in the error file that this process was itself given."""
    cause = report.causes[0]
    rank = next((rank for rank in report.ranks if rank.rank in cause.ranks), None)
    content = (read(error_files.get(rank.rank, "")) if rank else None) or describe(cause)
    if isinstance(content["message"], dict):
        content["message"]["errorCode"] = (exit_code(rank) if rank else 0) or report.exit_code
    try:
        with open(target, "w", encoding="ascii") as opened:
            json.dump(content, opened)
    except OSError as error:
        print(f"rankrun: cannot write {target} ({error.strerror})", file=sys.stderr)


def describe(cause: Cause) -> dict[str, Any]:
    """Gives what @record would have written."""
    extra = {"py_callstack": cause.traceback or cause.message, "timestamp": str(int(time.time()))}
    return {"message": {"message": cause.message, "extraInfo": extra}}
