"""Keeps the hidden file in a log folder that says which files a job wrote there, and whether it still runs.

With it rankrun moves or deletes only its own files in a folder that is the user's. It also takes the place of
a lock, which other NFS clients would not see. Its first line describes the writer, and each later line a
file. The job's id and state are in its name, so that a job can end on a full disk.

    state       the writer                                        becomes
    leading     runs, and has moved earlier jobs' files aside     ok or failed
    following   runs, as a further node of the leading one's job  ok or failed
    ok, failed  has ended

A writer that is killed leaves its state as it was. `Ledger.may_be_running` then judges by other signs.
"""

import contextlib
import json
import os
import re
import stat
import time
from binascii import crc32
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rankrun._records import registry
from rankrun._records.run_id import RUN_ID

REPORT = "report.json"
DISOWNED = -1  # as an item's size: the file is no longer rankrun's
TOUCH_TIME = 60.0  # a running job touches its ledger so often
SILENCE = 7 * 86400.0  # after which a job on another machine counts as over; it may have been suspended
_FILE = re.compile(rf"\.rankrun\.({RUN_ID.pattern})\.(leading|following|ok|failed)")
_INSIDE = re.compile(r"(\w[\w.-]*/)?\.?\w[\w.-]*")  # a name that cannot lead out of the folder


class Author(NamedTuple):
    """Describes the process that writes a ledger."""

    host: str
    pid: int
    birth: list[str]  # see registry.birth_of
    meeting: str  # the same for all nodes of a job that each run their own rankrun
    batch: str  # Slurm's id
    array: str  # that of its array
    requeues: int

    @classmethod
    def here(cls, meeting: str = "") -> "Author":
        pid, count = os.getpid(), os.environ.get("SLURM_RESTART_COUNT", "")
        batch, array = (os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID"))
        requeues = int(count) if count.isdecimal() else 0
        return cls(os.uname().nodename, pid, registry.birth_of(pid), meeting, batch, array, requeues)


class Item(NamedTuple):
    """Describes a file as rankrun last left it."""

    role: str  # its name in the documented layout; empty for a folder
    name: str
    size: int = 0
    crc: int = 0
    mtime: int = 0
    cuts: tuple[int, ...] = ()  # the offsets at which a log's middle may have been left out
    final: bool = False  # or else more may have been added: by its job, or by what that left running

    def is_start_of(self, file: BinaryIO) -> bool:
        """Tells whether the file begins with the bytes that rankrun wrote."""
        crc, left = 0, self.size
        file.seek(0)
        while left and (data := file.read(min(left, 1 << 20))):
            crc, left = crc32(data, crc), left - len(data)
        return not left and crc == self.crc

    def fits(self, file: BinaryIO) -> bool:
        """Tells whether the file is still exactly this one."""
        found = os.fstat(file.fileno())
        return found.st_size == self.size and (found.st_mtime_ns == self.mtime or self.is_start_of(file))

    def may_have_grown_into(self, file: BinaryIO) -> bool:
        """Tells whether the file may be this one with more added, though not by whom.

        Any file begins as an empty log does, so that proves nothing.
        """
        return bool(self.size) and not self.final and self.is_start_of(file)


class Ledger(NamedTuple):
    """Names one ledger. Its methods read the file anew each time, since another process may be writing it."""

    folder: str
    run_id: str
    state: str

    @property
    def path(self) -> str:
        return os.path.join(self.folder, f".rankrun.{self.run_id}.{self.state}")

    @property
    def closed(self) -> bool:
        return self.state in ("ok", "failed")

    def add(self, author: Author, items: list[Item]) -> None:
        """Appends the items. Closing the file each time is what shows the lines to other NFS clients."""
        with open(self.path, "a", encoding="ascii") as file:
            lines = items if file.tell() else [author, *items]  # a rank may have emptied the folder
            file.write("".join(f"{json.dumps(line)}\n" for line in lines))

    def author(self) -> Author | None:
        with contextlib.suppress(OSError, ValueError, TypeError), open(self.path, "rb") as file:
            return Author(*json.loads(file.readline()))
        return None

    def items(self) -> list[Item]:
        """Returns the files that the job has not disowned, in the order in which they were made."""
        found: dict[str, Item] = {}
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            file.readline()
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # a line that is cut short
                    item = Item(*json.loads(line))
                    if item.size == DISOWNED:
                        found.pop(item.name, None)
                    elif _INSIDE.fullmatch(item.name):
                        found[item.name] = item
        return list(found.values())

    def file(self, role: str) -> str | None:
        """Returns the path of the job's file with this role."""
        names = [item.name for item in self.items() if item.role == role]
        return os.path.join(self.folder, names[-1]) if names else None

    def may_be_running(self) -> bool:
        """Tells whether the writer may still run. In doubt it does, so that its files are left alone."""
        if self.closed:
            return False
        try:
            quiet = time.time() - os.stat(self.path).st_mtime
        except OSError:
            return True
        author, me = self.author(), Author.here()
        if author and author.batch and author.batch == me.batch and author.requeues < me.requeues:
            return False  # Slurm has ended it, and this process is its next run
        if author and author.host == me.host:
            if author.birth[:2] == me.birth[:2]:  # the same boot and pid namespace
                return registry.is_running(author.pid, author.birth)
            if author.birth[:1] != me.birth[:1] and quiet > time.monotonic() + TOUCH_TIME:
                return False  # this machine has been started again since
        return quiet < SILENCE


def ledgers_in(folder: str) -> list[Ledger]:
    """Lists the folder's ledgers, oldest first."""
    return [Ledger(folder, found[1], found[2]) for found in map(_FILE.fullmatch, names_in(folder)) if found]


def earlier_in(folder: str) -> list[str]:
    """Lists the folders that earlier jobs' files were moved to, oldest first."""
    roots = [os.path.join(folder, name) for name in names_in(folder) if name.partition(".")[0] == "earlier"]
    found = [path for root in roots if is_folder(root) for path in _runs_in(root)]
    return sorted(found, key=os.path.basename)


def find_ledger(folder: str, job: str) -> Ledger | None:
    """Finds the last ledger of the job with this id, rankrun's or Slurm's, that was given this folder."""

    def is_its(ledger: Ledger) -> bool:
        author = ledger.author() if job.isdigit() else None
        return job in (author.batch, author.array) if author else job == ledger.run_id

    places = [folder, *_runs_in(folder), *earlier_in(folder)]
    found = [ledger for place in places for ledger in ledgers_in(place) if is_its(ledger)]
    return max(found, key=lambda ledger: ledger.run_id, default=None)


def report_of(folder: str, job: str | None = None) -> str | None:
    """Returns the path of that job's report, or else of the folder's last. None while there is none."""
    own = find_ledger(folder, job) if job else max(ledgers_in(folder), default=None)
    return own.file(REPORT) if own and own.closed else None


@contextlib.contextmanager
def plain_file(folder: str, name: str) -> Iterator[BinaryIO]:
    """Opens a file for reading. Raises OSError for anything but a regular file that no link leads to."""
    path = os.path.join(folder, name)
    if not stat.S_ISREG(os.lstat(path).st_mode) or ("/" in name and not is_folder(os.path.dirname(path))):
        raise FileExistsError(path)
    with open(path, "rb") as file:
        yield file


def is_folder(path: str) -> bool:
    """Tells whether the path is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def names_in(folder: str) -> list[str]:
    """Lists a folder in order. One that cannot be read is empty."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _runs_in(folder: str) -> list[str]:
    paths = (os.path.join(folder, name) for name in names_in(folder) if RUN_ID.fullmatch(name))
    return list(filter(is_folder, paths))
