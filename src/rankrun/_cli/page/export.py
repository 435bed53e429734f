"""Implements `rankrun report --html` and `--trace`.

Either is printed where the job's files are, which may be another machine, and saved where the user is.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.live import stored
from rankrun._cli.live.printing import fail, say
from rankrun._cli.live.stored import StoredJob
from rankrun._cli.page import document, trace
from rankrun._cli.page.course import JobCourse
from rankrun._model.report import RankReport
from rankrun._model.timeline import TIMELINE_FORMAT

_LOG_END = 1 << 16
_NEXT = {"html": "Open it in a browser.", "trace": "Open it in https://ui.perfetto.dev."}


def show(given: str | None, values: dict[str, Any]) -> int:
    """Prints the page or the trace."""
    jobs = stored.of_job(given)
    if len(jobs) > 1:
        example = jobs[0].name if jobs[0].name.endswith(f"_{jobs[0].task}") else jobs[0].folder
        raise UsageError(f"that job is an array, and a file shows one task. Name one, such as {example}.")
    if not (job := jobs[0]).report:
        return fail(f"job {job.name} {job.lack}")
    timeline = job.timeline()
    if timeline and timeline.get("format", TIMELINE_FORMAT) != TIMELINE_FORMAT:
        return fail(f"a newer rankrun has written {job.timeline_path}. Upgrade this one.")
    try:
        course = JobCourse(job.name, job.report, dict(timeline or {}))
        text = document.page(course, partial(_end_of_log, job)) if "html" in values else trace.trace(course)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        cure = f" Without {job.timeline_path}, the rest may open." if timeline else ""
        return fail(f"the files of job {job.name} are not as rankrun writes them ({error!r}).{cure}")
    sys.stdout.buffer.write(text.encode())
    return 0


def save(kind: str, path: str, printer: Callable[[], int]) -> int:
    """Writes what `printer` prints to the file, which is left as it was unless that succeeds."""
    with tempfile.TemporaryFile() as printed:
        terminal = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            status = printer()
            sys.stdout.flush()
        finally:
            os.dup2(terminal, 1)
            os.close(terminal)
        if status:
            return status
        printed.seek(0)
        try:
            with open(path, "wb") as file:
                shutil.copyfileobj(printed, file)
                is_output = os.path.sameopenfile(file.fileno(), 1)
        except OSError as error:
            return fail(f"cannot write {path}: {error.strerror}. Give --{kind} another file.")
    if not is_output:
        say(f"Wrote {path}. {_NEXT[kind]}")
    return 0


def _end_of_log(job: StoredJob, rank: RankReport, is_earlier: bool) -> str:
    """Looks in the job's folder, which may have moved. The report's own path may be a later job's by now."""
    if not rank.log or not job.folder:
        return ""
    folder, name = os.path.split(rank.log)
    try:
        with open(os.path.join(job.folder, os.path.basename(folder) * is_earlier, name), "rb") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_END))
            data = file.read(_LOG_END)
    except OSError:
        return ""
    return ((data.partition(b"\n")[2] or data) if start else data).decode(errors="surrogateescape")
