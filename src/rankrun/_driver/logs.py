"""A job's folder: a log for each rank, and the report."""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable

from rankrun._errors import UsageError
from rankrun._files import Appender
from rankrun._state import state_folder

KEPT_JOBS = 100
KEPT_EARLIER = 10
_OURS = re.compile(r"rank-\d+\.log|report\.json|attempt-\d+")
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def new_run_id() -> str:
    """These sort by age, down to a few milliseconds."""
    now = time.time()
    return (
        f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(now))}-{int(now % 1 * 256):02x}{os.urandom(2).hex()}"
    )


def list_submitted(job_id: str, folder: str) -> None:
    """Make a batch job's folder known by Slurm's id, and prune those of earlier ones. Raises OSError."""
    jobs, submitted = state_folder("jobs"), state_folder("submitted")
    for name in sorted(os.listdir(submitted))[:-KEPT_JOBS]:
        if os.path.exists(os.path.join(submitted, name, "report.json")):  # the others may still be queued
            with contextlib.suppress(OSError):
                os.close(_lock(os.path.join(submitted, name)))
                _remove(os.path.join(submitted, name))
    for name in filter(str.isdigit, os.listdir(jobs)):
        if name == job_id or not os.path.exists(os.path.join(jobs, name)):
            os.unlink(os.path.join(jobs, name))
    os.symlink(folder, os.path.join(jobs, job_id))


class Logs:
    """With no folder it keeps nothing."""

    def __init__(self, folder: str | None = None, lock: int | None = None) -> None:
        self.folder = folder
        self.warn: Callable[[str], object] = lambda text: None
        self._lock = lock
        self._files = Appender(
            lambda error: self.warn(
                f"rankrun: cannot write logs in {folder} ({error.strerror}). The job goes on."
            )
        )

    @classmethod
    def open(cls, given: str | None, run_id: str, *, shared: bool = False) -> "Logs":
        """A `shared` folder is rotated by another node's rankrun."""
        if given == os.devnull:
            return cls()
        try:
            logs = cls._in(os.path.abspath(given), run_id, shared) if given else None
        except OSError as error:
            raise UsageError(
                f"cannot write logs in {given} ({error.strerror}). Give --log-dir a writable folder."
            ) from None
        try:
            jobs = state_folder("jobs")
            _prune(jobs, KEPT_JOBS - 1)
            entry = os.path.join(jobs, run_id)
            if logs and logs.folder:
                os.symlink(logs.folder, entry)
                return logs
            os.mkdir(entry, 0o700)
            return cls(entry, _lock(entry))
        except OSError:
            return logs or cls()  # the job matters more than a place for its logs

    @classmethod
    def _in(cls, folder: str, run_id: str, shared: bool) -> "Logs":
        os.makedirs(folder, exist_ok=True)
        probe = os.path.join(folder, f".{run_id}")
        os.close(os.open(probe, os.O_CREAT | os.O_WRONLY, 0o600))
        os.unlink(probe)
        if shared:
            return cls(folder)
        try:
            lock = _lock(folder)
        except BlockingIOError:  # a running job has this folder
            return cls._in(os.path.join(folder, run_id), run_id, shared)
        try:
            _set_aside(folder, [name for name in os.listdir(folder) if _OURS.fullmatch(name)], run_id)
        except OSError:
            os.close(lock)
            raise
        return cls(folder, lock)

    def path(self, rank: int, attempt: int | None = None) -> str | None:
        """Where the log is now, or where `retire` puts it."""
        if self.folder is None:
            return None
        return os.path.join(
            self.folder, *([] if attempt is None else [f"attempt-{attempt}"]), f"rank-{rank}.log"
        )

    def begin(self, ranks: Collection[int]) -> None:
        if self.folder:
            with self._files.trying():
                # Any that are here are another job's, in a folder that only this node sees.
                stale = {f"rank-{rank}.log" for rank in ranks}.intersection(os.listdir(self.folder))
                _set_aside(self.folder, stale, new_run_id())
        for rank in ranks:
            self.write(rank, b"")

    def write(self, rank: int, data: bytes) -> None:
        if path := self.path(rank):
            self._files.append(path, data)

    def retire(self, attempt: int, ranks: Iterable[int]) -> None:
        """Make room for the next attempt."""
        self._files.close()
        for rank in ranks:
            if (old := self.path(rank)) and (new := self.path(rank, attempt)):
                with self._files.trying():
                    os.makedirs(os.path.dirname(new), exist_ok=True)
                    os.replace(old, new)

    def finish(self, report: object) -> None:
        self._files.close()
        if self.folder:
            draft = os.path.join(self.folder, f".report-{os.urandom(4).hex()}")
            with self._files.trying():
                with open(draft, "w", encoding="ascii") as file:
                    file.write(json.dumps(report, default=vars) + "\n")
                os.replace(draft, os.path.join(self.folder, "report.json"))
            with contextlib.suppress(OSError):
                os.unlink(draft)
        self.close()

    def close(self) -> None:
        self._files.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _lock(folder: str) -> int:
    """Marks a running job's folder. Raises BlockingIOError if it is marked already."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise
    except OSError:
        pass  # some network file systems have no locks
    return fd


def _set_aside(folder: str, names: Collection[str], run_id: str) -> None:
    if names:
        earlier = os.path.join(folder, "earlier")
        os.makedirs(os.path.join(earlier, run_id), exist_ok=True)
        for name in names:
            os.replace(os.path.join(folder, name), os.path.join(earlier, run_id, name))
        _prune(earlier, KEPT_EARLIER)


def _prune(folder: str, kept: int) -> None:
    for name in sorted(filter(RUN_ID.fullmatch, os.listdir(folder)))[:-kept]:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            if os.path.islink(path):
                os.unlink(path)
            else:
                os.close(_lock(path))
                _remove(path)


def _remove(folder: str) -> None:
    """shutil would cost every job a few milliseconds to import."""
    with os.scandir(folder) as entries:
        for entry in entries:
            (_remove if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
    os.rmdir(folder)
