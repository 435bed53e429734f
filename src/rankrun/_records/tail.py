"""Finds and prints the logs of running and finished jobs, for `rankrun logs`.

It reads while the job writes. Between two reads a log may be cut, or moved aside by a restart.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from rankrun._base.text import whole_lines
from rankrun._records.cuts import cut_in
from rankrun._records.detached import detached_jobs, find_detached
from rankrun._records.ledger import earlier_in, find_ledger, ledgers_in, names_in
from rankrun._records.run_id import RUN_ID
from rankrun._records.state import state_folder

_LOG = re.compile(r"(?:attempt-(\d+)/)?rank-(\d+)\.log")
_POLL = 0.1
_CHUNK = 1 << 20


def known_jobs() -> list[str]:
    """Lists the ids of the jobs that have logs, oldest first."""
    return sorted(job_ids(), key=lambda job: (began(job), job))


def job_ids() -> set[str]:
    return {*names_in(state_folder("jobs")), *detached_jobs()}


def began(job: str) -> float:
    """Says when a job began. A Slurm id does not tell, and one from another time zone misleads."""
    if (own := find_detached(job)) and (driver := own.driver()):
        return driver.started
    with contextlib.suppress(OSError, ValueError):
        if RUN_ID.fullmatch(job):
            return time.mktime(time.strptime(job[:15], "%Y%m%d-%H%M%S")) + int(job[16:18], 16) / 256
        return os.lstat(os.path.join(state_folder("jobs"), job)).st_mtime
    return 0.0


def folder_of(job: str) -> str:
    """Finds the job's logs. A later job with the same --log-dir moves them aside, under its own id."""
    folder = os.path.join(state_folder("jobs"), job)
    if ledger := find_ledger(folder, job):
        return ledger.folder
    later = [path for path in earlier_in(folder) if os.path.basename(path) > job]
    return later[0] if RUN_ID.match(job) and later and not ledgers_in(later[0]) else folder


def ranks_in(folder: str, job: str) -> list[int]:
    return sorted(
        rank for rank, logs in index_of(folder, job).items() if any(not log.retired for log in logs)
    )


def show(
    folder: str, job: str, ranks: list[int], out: BinaryIO, *, label: bool, running: Callable[[], bool]
) -> None:
    """Prints each log in turn, and then what is added for as long as the job is running."""
    index = index_of(folder, job)
    tails = {rank: _Tail(index.get(rank, []), b"[rank %d] " % rank * label) for rank in ranks}
    while True:
        goes_on = running()
        index = index_of(folder, job)
        for rank, tail in tails.items():
            tail.copy(index.get(rank, []), out, last=not goes_on)
        out.flush()
        if not goes_on:
            return
        time.sleep(_POLL)


class RankLog(NamedTuple):
    """Locates the log of one rank in one attempt."""

    path: str
    attempt: int | None = None  # if it is an earlier one's
    cuts: tuple[int, ...] = ()
    ledger: str = ""
    ledger_size: int | None = None  # before it was read

    @property
    def retired(self) -> bool:
        return self.attempt is not None


def index_of(folder: str, job: str) -> dict[int, list[RankLog]]:
    """Returns each rank's logs, oldest first."""
    index: dict[int, list[RankLog]] = {}
    ledgers = ledgers_in(folder)
    for ledger in ledgers:
        size = _size(ledger.path)
        for item in ledger.items():
            if found := _LOG.fullmatch(item.role):
                attempt = int(found[1]) if found[1] else None
                log = RankLog(os.path.join(folder, item.name), attempt, item.cuts, ledger.path, size)
                index.setdefault(int(found[2]), []).append(log)
    if any(ledger.run_id == job or job.isdigit() for ledger in ledgers):
        return index
    # The job kept no ledger, so the names must tell.
    taken = {log.path for logs in index.values() for log in logs}
    named = filter(None, map(_LOG.fullmatch, names_in(folder)))
    paths = {int(found[2]): os.path.join(folder, found[0]) for found in named}
    return {rank: [RankLog(path)] for rank, path in paths.items() if path not in taken}


def piece_of(log: RankLog, position: int, size: int, last: bool) -> tuple[bytes, int] | None:
    """Reads on from a position in the rank's output, and returns the next one too. A cut gives its line.

    Returns None if the log is not there, or unless this is the `last` look, if it may be another file by now.
    """
    with contextlib.suppress(FileNotFoundError), open(log.path, "rb") as file:
        if not last and _size(log.ledger) != log.ledger_size:
            return None
        offset = position
        if cut := cut_in(file, log.cuts):
            if position < cut.offset:
                size = min(size, cut.offset - position)
            elif (missed := cut.offset + cut.left_out - position) > 0:
                return cut._replace(left_out=missed).line, position + missed
            else:
                offset += len(cut.line) - cut.left_out
        file.seek(offset)
        data = file.read(size)
        return data, position + len(data)
    return None


class _Tail:
    """Follows one rank's output. It keeps no file open, since there may be thousands of ranks."""

    def __init__(self, logs: list[RankLog], label: bytes) -> None:
        self._label = label
        self._done = {log.path for log in logs if log.retired}
        self._position = 0  # in all that the rank has printed in this attempt
        self._unfinished = b""

    def copy(self, logs: list[RankLog], out: BinaryIO, last: bool) -> None:
        # A restart has moved these, perhaps with lines that were not read yet.
        for log in (log for log in logs if log.retired and log.path not in self._done):
            self._copy(log, out, last=True)
            self._done.add(log.path)
            self._position = 0
        for log in [log for log in logs if not log.retired][-1:]:
            self._copy(log, out, last)
        if last and self._unfinished:
            self._write(b"\n", out)

    def _copy(self, log: RankLog, out: BinaryIO, last: bool) -> None:
        while (piece := piece_of(log, self._position, _CHUNK, last)) and piece[0]:
            data, self._position = piece
            self._write(data, out)

    def _write(self, data: bytes, out: BinaryIO) -> None:
        if not self._label:
            out.write(data)
            return
        lines, self._unfinished = whole_lines(self._unfinished + data)
        out.write(b"".join(self._label + line + b"\n" for line in lines))


def _size(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None
