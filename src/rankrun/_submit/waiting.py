"""Follows a submitted job's output until it has ended, through any requeues."""

import json
import os
import signal
import sys
import time

from rankrun._files import added_to
from rankrun._submit import commands
from rankrun._submit.script import OUTPUTS

_READ_PAUSE = 0.1
_LONGEST_PAUSE = 15.0  # between questions to the controller, which a whole site shares
_STATUSES = {"COMPLETED": 0, "CANCELLED": 128 + signal.SIGTERM, "TIMEOUT": 124, "DEADLINE": 124}
_OTHER_ENDS = ("FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "GONE")


def follow(job_id: str, folder: str, offsets: list[int]) -> int:
    """Returns the job's exit status. `offsets` is what its output files held before it."""
    report = os.path.join(folder, "report.json")
    began = next_question = time.monotonic()
    reported = _age(report)
    earlier_report = reported
    while True:
        _copy(folder, offsets)
        if _age(report) != reported:  # its end is near, so ask often again
            reported, began, next_question = _age(report), time.monotonic(), 0
        if time.monotonic() >= next_question:
            state, code = commands.state_of(job_id)
            if state in _STATUSES or state in _OTHER_ENDS:
                break
            next_question = time.monotonic() + min(0.2 + (time.monotonic() - began) / 10, _LONGEST_PAUSE)
        time.sleep(_READ_PAUSE)
    _copy(folder, offsets)
    if state == "GONE" and _age(report) not in (None, earlier_report):
        with open(report, "rb") as file:
            return int(json.load(file)["exit_code"])
    if state != "COMPLETED" and not (state == "FAILED" and code):
        print(f"rankrun: Slurm job {job_id} ended as {state}. Logs: {folder}", file=sys.stderr)
    return _STATUSES.get(state, code if state == "FAILED" and code else 125)


def sizes(folder: str) -> list[int]:
    paths = [os.path.join(folder, name) for name in OUTPUTS]
    return [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]


def _age(path: str) -> float | None:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def _copy(folder: str, offsets: list[int]) -> None:
    for index, stream in enumerate((sys.stdout, sys.stderr)):
        for data in added_to(os.path.join(folder, OUTPUTS[index]), offsets[index]):
            stream.buffer.write(data)
            offsets[index] += len(data)
        stream.buffer.flush()
