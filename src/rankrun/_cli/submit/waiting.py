"""Follows a submitted job's output until it has ended, through any requeues and all tasks of an array."""

import json
import os
import signal
import sys
import time

from rankrun._base.errors import StartError
from rankrun._base.files import added_to, write_all
from rankrun._base.text import whole_lines
from rankrun._cli.submit import commands
from rankrun._cli.submit.commands import JobState
from rankrun._cli.submit.folder import UNSEEN, of_task, order, outputs, tasks_with_output
from rankrun._records.ledger import report_of

_READ_PAUSE = 0.1
_LONGEST_PAUSE = 15.0  # between questions to the controller, which a whole site shares
_STATUSES = {"COMPLETED": 0, "CANCELLED": 128 + signal.SIGTERM, "TIMEOUT": 124, "DEADLINE": 124}
# GONE is not Slurm's: it stands for a task that Slurm has forgotten.
_ENDS = (*commands.ENDS.split(), "GONE")


class OutputFollower:
    """Copies a job's output files to the console, and asks Slurm now and then whether it has ended.

    It is made before the job is submitted, so that it can pass over what earlier jobs left in the folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._tasks = {name: _TaskOutput(folder, name) for name in tasks_with_output(folder)}
        self._states: dict[str, JobState] = {}
        for task in self._tasks.values():
            task.skip_earlier()

    def follow(self, job_id: str) -> int:
        """Returns the job's exit status: that of the first task that failed, if it is an array."""
        began = next_question = time.monotonic()
        while True:
            if time.monotonic() >= next_question:
                if self._ask(job_id):
                    break
                next_question = time.monotonic() + min(0.2 + (time.monotonic() - began) / 10, _LONGEST_PAUSE)
            for task in self._running():
                task.copy()
                if task.has_new_report():  # its end is near, so ask often again
                    began, next_question = time.monotonic(), 0
            time.sleep(_READ_PAUSE)
        tasks = sorted(self._states, key=order)
        for name in tasks:
            self._task(name).copy(last=True)  # a file server may have been late with the last lines
        statuses = [self._task(name).conclude(job_id, self._states[name]) for name in tasks]
        return next(filter(None, statuses), 0)

    def _ask(self, job_id: str) -> bool:
        """Tells whether all tasks have ended. States are kept, since Slurm forgets a task minutes later."""
        told = commands.states_of(job_id)
        if told is None:
            return False
        gone = {name: JobState("GONE") for name, state in self._states.items() if state.name not in _ENDS}
        for name, state in (gone | told).items():
            if state.name in _ENDS and self._states.get(name) != state:
                self._task(name).copy(last=True)
            self._states[name] = state
        if not self._states:
            self._states = dict.fromkeys(tasks_with_output(self._folder) or [""], JobState("GONE"))
        return all(state.name in _ENDS for state in self._states.values())

    def _running(self) -> list["_TaskOutput"]:
        started = tasks_with_output(self._folder)
        return [
            self._task(name) for name in started if self._states.get(name, JobState("")).name not in _ENDS
        ]

    def _task(self, name: str) -> "_TaskOutput":
        if name not in self._tasks:
            self._tasks[name] = _TaskOutput(self._folder, name)
        return self._tasks[name]


class _TaskOutput:
    """Follows the files of one task of an array, or of a job that is no array."""

    def __init__(self, folder: str, name: str) -> None:
        self._name, self._folder = name, of_task(folder, name)
        self._paths = [os.path.join(folder, file) for file in outputs(name)]
        self._offsets, self._unfinished = [0, 0], [b"", b""]
        self._reported: float | None = None

    def skip_earlier(self) -> None:
        self._offsets = [os.path.getsize(path) if os.path.exists(path) else 0 for path in self._paths]
        self._reported = _report_time(self._folder)

    def has_new_report(self) -> bool:
        before, self._reported = self._reported, _report_time(self._folder)
        return before != self._reported

    def copy(self, *, last: bool = False) -> None:
        for index in (0, 1):
            for data in added_to(self._paths[index], self._offsets[index]):
                self._offsets[index] += len(data)
                self._show(index, self._labelled(index, data) if self._name else data)
            if last and self._unfinished[index]:
                self._show(index, self._labelled(index, b"\n"))

    def conclude(self, job_id: str, state: JobState) -> int:
        """Returns the exit status, and says how the task ended where its own output does not."""
        if state.name == "GONE" and (report := report_of(self._folder, job_id)):
            with open(report, "rb") as file:
                code = int(json.load(file)["exit_code"])
            state = JobState("FAILED" if code else "COMPLETED", code)
        exited = state.name == "FAILED" and state.code
        unseen = state.name == "FAILED" and not any(map(os.path.exists, self._paths))
        if state.name != "COMPLETED" and (self._name or unseen or not exited):
            who = f"task {self._name} of Slurm job {job_id}" if self._name else f"Slurm job {job_id}"
            how = f"failed with status {state.code}" if exited else f"ended as {state.name}"
            where = UNSEEN.format(self._folder) if unseen else f"Logs: {self._folder}"
            print(f"rankrun: {who} {how}. {where}", file=sys.stderr)
        return state.code if exited else _STATUSES.get(state.name, 125)

    def _show(self, index: int, data: bytes) -> None:
        try:
            write_all(index + 1, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise StartError(
                f"cannot show the job's output ({error.strerror}). The job goes on, and writes it to "
                f"{self._paths[index]}."
            ) from None

    def _labelled(self, index: int, data: bytes) -> bytes:
        lines, self._unfinished[index] = whole_lines(self._unfinished[index] + data)
        return b"".join(b"[task %s] %s\n" % (self._name.encode(), line) for line in lines)


def _report_time(folder: str) -> float | None:
    try:
        return os.stat(path).st_mtime if (path := report_of(folder)) else None
    except OSError:
        return None
