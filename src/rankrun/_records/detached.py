"""Keeps what a detached job has in place of a terminal: its console's text, and how it ended.

Each has a folder of its own, apart from its logs, since --log-dir may be reused, deleted or /dev/null.
"""

import contextlib
import json
import os
import time
from typing import Any, NamedTuple

from rankrun._base.files import added_to, write_all
from rankrun._records import registry
from rankrun._records.ledger import REPORT, names_in
from rankrun._records.pruning import KEPT_JOBS
from rankrun._records.registry import RegistryEntry
from rankrun._records.run_id import RUN_ID
from rankrun._records.state import state_folder, write_whole

# By stream. Where the second is missing, the first has both, in their order.
_CONSOLE = {1: "console.log", 2: "stderr.log"}
_POLL = 0.1


class DetachedJob(NamedTuple):
    id: str

    def path(self, name: str = "") -> str:
        return os.path.join(state_folder("detached"), self.id, name)

    def create(self, *, one_file: bool) -> list[int]:
        """Makes the folder, and returns descriptors for standard output and error. Raises OSError."""
        os.mkdir(self.path(), 0o700)
        names = [_CONSOLE[1], _CONSOLE[1 if one_file else 2]]
        return [os.open(self.path(name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) for name in names]

    def begin(self, driver: RegistryEntry) -> None:
        registry.write(driver, self.path("driver"))

    def end(self, status: int, report: dict[str, Any] | None) -> None:
        with contextlib.suppress(OSError):
            if report:
                write_whole(self.path(REPORT), report)
        with contextlib.suppress(OSError):
            write_whole(self.path("status"), status)

    def driver(self) -> RegistryEntry | None:
        return registry.read(self.path("driver.json"))

    def status(self) -> int | None:
        """Returns the exit status. There is none while it runs, or if its rankrun was killed."""
        with contextlib.suppress(OSError, ValueError), open(self.path("status"), "rb") as file:
            return int(json.load(file))
        return None

    def may_be_running(self) -> bool:
        driver = self.driver()
        return bool(driver and self.status() is None and registry.may_be_alive(driver))

    def show(self, *, follow: bool, to: int | None = None) -> None:
        """Copies the console's text to this process's streams, or all `to` one."""
        offsets = dict.fromkeys(_CONSOLE, 0)
        while True:
            goes_on = follow and self.may_be_running()
            for stream, name in _CONSOLE.items():
                for data in added_to(self.path(name), offsets[stream]):
                    offsets[stream] += len(data)
                    write_all(to or stream, data)
            if not goes_on:
                return
            time.sleep(_POLL)


def detached_jobs() -> list[str]:
    """Lists their ids, oldest first."""
    return list(filter(RUN_ID.fullmatch, names_in(state_folder("detached"))))


def find_detached(id: str) -> DetachedJob | None:
    return DetachedJob(id) if RUN_ID.fullmatch(id) and DetachedJob(id).driver() else None


def prune_detached() -> None:
    import shutil

    for job in map(DetachedJob, detached_jobs()[:-KEPT_JOBS]):
        if not job.may_be_running():
            shutil.rmtree(job.path(), ignore_errors=True)
