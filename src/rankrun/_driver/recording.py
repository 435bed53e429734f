"""Gathers the report's `job`, and keeps the job's entry in the user's history. Nothing here blocks."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from rankrun._base.hiding import command_line
from rankrun._base.version import __version__
from rankrun._driver.output.disk import Disk
from rankrun._driver.spec import JobSpec
from rankrun._model.report import JobRecord, Report, report_json
from rankrun._records import history
from rankrun._shipping.checkout import CheckoutProbe
from rankrun._wire.messages import Installed


class JobRecorder:
    def __init__(self, spec: JobSpec, run_id: str, cwd: str, environ: Mapping[str, str], disk: Disk) -> None:
        self._spec, self._disk = spec, disk
        words, variables = spec.command or spec.program.words(), {**environ, **(spec.options.env or {})}
        name = spec.program.target if spec.program.kind != "code" else ""
        command = command_line(words, variables, name)
        self._job = JobRecord(run_id, command, cwd, round(time.time(), 3), rankrun=__version__)
        self._probe = CheckoutProbe(None)
        self._versions: Installed | None = None
        self._is_listed = False

    def begin(self, *, is_listed: bool) -> None:
        """A job with no log folder is not listed in the history."""
        if self._spec.keep_logs:  # tests and errands, which are many and short, keep no report
            self._probe = CheckoutProbe(self._job.folder)
        self._is_listed, batch = is_listed, ""
        if self._spec.options.submitted:
            array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
            batch = f"{array}_{task}" if task else os.environ.get("SLURM_JOB_ID", "")
        if is_listed:
            self._disk.do(partial(history.begin, self._job, batch))

    def hear(self, versions: Installed) -> None:
        if not self._versions or versions.rank <= self._versions.rank:
            self._versions = versions

    def record(self) -> JobRecord:
        """Says what is known now that the ranks are gone."""
        commit, dirty = self.stop()
        python, torch = self._versions[1:] if self._versions else (None, None)
        seconds = round(max(0.0, time.time() - self._job.started), 3)
        return replace(self._job, seconds=seconds, commit=commit, dirty=dirty, python=python, torch=torch)

    def stop(self) -> tuple[str | None, bool | None]:
        found = self._probe.stop()
        self._disk.do(self._probe.close)
        return found

    def finish(self, report: Report, text: str) -> None:
        def write() -> None:
            whole = report_json(report, text) if self._spec.options.log_dir else None
            history.end(self._job.id, report, whole)

        if self._is_listed:
            self._disk.do(write)
