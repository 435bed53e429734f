"""Finds and prints the logs of running and finished jobs."""

import os
import re
import time
from collections.abc import Callable
from typing import BinaryIO

from rankrun._driver.logs import RUN_ID
from rankrun._state import state_folder
from rankrun._text import whole_lines

_LOG = re.compile(r"rank-(\d+)\.log")
_POLL = 0.1
_CHUNK = 1 << 20


def known_jobs() -> list[str]:
    """Those that have logs, oldest first."""
    jobs = state_folder("jobs")
    return sorted(_names(jobs), key=lambda name: _began(jobs, name))


def folder_of(job: str) -> str:
    """A later job with the same --log-dir has moved this one's files aside, under its own id."""
    folder = os.path.join(state_folder("jobs"), job)
    later = [name for name in _names(os.path.join(folder, "earlier")) if RUN_ID.match(job) and name > job]
    return os.path.join(folder, "earlier", later[0]) if later else folder


def ranks_in(folder: str) -> list[int]:
    return sorted(int(found[1]) for found in map(_LOG.fullmatch, _names(folder)) if found)


def show(folder: str, ranks: list[int], out: BinaryIO, *, label: bool, running: Callable[[], bool]) -> None:
    """Prints each log in turn, and then what is added for as long as the job is running."""
    tails = [_Tail(os.path.join(folder, f"rank-{rank}.log"), b"[rank %d] " % rank * label) for rank in ranks]
    while True:
        goes_on = running()
        for tail in tails:
            tail.copy(out, last=not goes_on)
        out.flush()
        if not goes_on:
            return
        time.sleep(_POLL)


class _Tail:
    """Keeps no file open, since there may be thousands."""

    def __init__(self, path: str, label: bytes) -> None:
        self._path, self._label = path, label
        self._inode = self._position = 0
        self._unfinished = b""

    def copy(self, out: BinaryIO, last: bool) -> None:
        self._copy(self._path, out)
        if last and self._unfinished:
            self._write(b"\n", out)

    def _copy(self, path: str, out: BinaryIO) -> None:
        try:
            file = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            return  # between two attempts
        with file:
            inode = os.fstat(file.fileno()).st_ino
            if inode != self._inode:
                if path != self._path:
                    return
                self._finish_retired(out)
                self._inode, self._position = inode, 0
            file.seek(self._position)
            while data := file.read(_CHUNK):
                self._position += len(data)
                self._write(data, out)

    def _finish_retired(self, out: BinaryIO) -> None:
        """A restart has moved the file, perhaps with lines that were not read yet."""
        folder, name = os.path.split(self._path)
        for attempt in _names(folder) if self._inode else ():
            if attempt.startswith("attempt-"):
                self._copy(os.path.join(folder, attempt, name), out)

    def _write(self, data: bytes, out: BinaryIO) -> None:
        if not self._label:
            out.write(data)
            return
        lines, self._unfinished = whole_lines(self._unfinished + data)
        out.write(b"".join(self._label + line + b"\n" for line in lines))


def _began(jobs: str, name: str) -> str:
    """A scheduler's id, unlike ours, does not tell."""
    try:
        made = os.lstat(os.path.join(jobs, name)).st_mtime
    except OSError:
        return ""
    return name if RUN_ID.match(name) else time.strftime("%Y%m%d-%H%M%S", time.localtime(made))


def _names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
