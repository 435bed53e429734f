"""Writes one job's files in a log folder, on the disk's thread.

The folder may be the user's, and the ranks or another job may write there too. So rankrun overwrites nothing
that is not its own: where a name is taken it uses another, and it notes each file in the job's ledger.
"""

import contextlib
import itertools
import os
import re
import time
from binascii import crc32
from collections.abc import Callable, Collection, Iterator

from rankrun._base.files import Appender, other_names
from rankrun._driver.output import rotation
from rankrun._driver.output.log_file import LogFile, SizeLimit
from rankrun._records import times
from rankrun._records.ledger import DISOWNED, Author, Item, Ledger, ledgers_in, plain_file

_LOG = re.compile(r"rank-\d+(\.rankrun[-\d]*)?\.log")
_MEASURE_TIME = 1.0
_MOST_TIMES = 1 << 20  # bytes, or about 35,000 marks


def role_of(rank: int, attempt: int | None = None) -> str:
    """Names a rank's log as the manual does. The file has this name unless that is taken."""
    return f"rank-{rank}.log" if attempt is None else f"attempt-{attempt}/rank-{rank}.log"


class LogFolder:
    """Holds the job's ledger and logs. Once it is made, a failing disk costs a warning and raises nothing."""

    def __init__(
        self, ledger: Ledger, author: Author, *, private: bool, say: Callable[[str], object]
    ) -> None:
        """Creates the ledger, or raises OSError. Logs are cut only in a `private` folder, rankrun's own."""
        self.path, self.mark = ledger.folder, ledger.path
        self.names: dict[str, str] = {}  # by role
        self._ledger, self._author, self._private, self._say = ledger, author, private, say
        self._files = Appender(
            lambda error: say(f"cannot write logs in {self.path} ({error.strerror}). The job goes on.")
        )
        self._logs: dict[int, LogFile] = {}
        self._times: LogFile | None = None
        self._limit: SizeLimit | None = None
        self._measured = 0.0
        self._clashes: list[str] = []
        self._lines: list[Item] = []
        os.close(os.open(ledger.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        with self._files.trying():
            ledger.add(author, [])

    @classmethod
    def claim(
        cls, ledger: Ledger, author: Author, *, private: bool, say: Callable[[str], object]
    ) -> "LogFolder":
        """Takes a folder that others may use too, or one inside it if a job runs there. Raises OSError."""
        os.makedirs(ledger.folder, exist_ok=True)
        folder = cls(ledger, author, private=private, say=say)
        if ledger.state == "following":
            return folder
        # Each looks only after it has signed, so of two that come at once, at least one sees the other.
        others = (one for one in ledgers_in(ledger.folder) if one.state == "leading" and one != ledger)
        if other := next(filter(Ledger.may_be_running, others), None):
            os.unlink(ledger.path)
            inner = os.path.join(ledger.folder, ledger.run_id)
            say(f"job {other.run_id} has not ended in {ledger.folder}, so this job's logs are in {inner}.")
            return cls.claim(ledger._replace(folder=inner), author, private=private, say=say)
        with folder._files.trying():
            rotation.set_aside(folder.path, ledger.run_id)
        return folder

    def begin(self, ranks: Collection[int]) -> None:
        """Creates the logs of these ranks, which are about to start."""
        if self._ledger.state == "following":
            with self._files.trying():  # the coordinating node may not see this folder
                rotation.set_aside(self.path, self._ledger.run_id)
        self._measure(len(ranks))
        for rank in ranks:
            if rank not in self._logs:
                with self._files.trying():
                    self._create(rank)
        self._record()

    def write(self, rank: int, data: bytes, *, whole: bool) -> None:
        """Adds to a rank's log. With `whole`, the log is the only copy and so is never cut."""
        with self._files.trying():
            log = self._own(rank) or self._create(rank)
            was = log.item
            if self._limit and time.monotonic() > self._measured + _MEASURE_TIME:
                self._measure(len(self._logs))
            if self._limit and not whole and log.item.size + len(data) > self._limit.size:
                if log.plan_cut(self._limit):
                    self._record(log.item)
                log.cut(data, self._limit)
            else:
                log.append(data)
            if not was.size:
                self._lines.append(log.item)  # by which it is known if this process is killed
        self._record()

    def add_times(self, lines: bytes) -> None:
        """Adds marks to the file of times, and thins that when it is full."""
        with self._files.trying():
            if not (self._times and self._times.is_intact()):  # a rank may have emptied the folder
                item = Item(times.TIMES, f".rankrun.{self._ledger.run_id}.{times.TIMES}")
                self._times = LogFile(self.path, item, self._files)
                self._times.append(times.HEADING)
                self._record(self._times.item)  # by which it is known if this process is killed
            # A disk that is nearly full has its room for the logs.
            most = (
                min(_MOST_TIMES, self._limit.size * len(self._logs) // 4)
                if self._limit and self._logs
                else _MOST_TIMES
            )
            if self._times.item.size + len(lines) <= most:
                return self._times.append(lines)
            marks = times.marks_in(b"".join(self._times.remains()) + lines)
            kept = times.thinned(marks, most // 2 // len(marks[-1].line))
            self._times.replace(times.HEADING, b"".join(mark.line for mark in kept))

    def retire(self, attempt: int, ranks: Collection[int]) -> None:
        """Moves the logs to their attempt's folder."""
        place = ""
        for rank in ranks:
            with self._files.trying():
                if log := self._own(rank):
                    place = place or self._make_folder(f"attempt-{attempt}")
                    name = next(self._free(f"{place}/{role_of(rank)}"))
                    os.rename(log.path, os.path.join(self.path, name))
                    moved = log.item._replace(role=role_of(rank, attempt), name=name, final=True)
                    self._lines += [moved, log.item._replace(size=DISOWNED)]
                    self._named(moved)
            self._logs.pop(rank, None)
        self._files.close()
        self._record()

    def hand_over(self, ranks: Collection[int]) -> None:
        """Lets go of these logs, to which another process adds from now on."""
        self._let_go(ranks, final=False)

    def settle(self) -> None:
        """Lets go of the remaining logs, which are complete."""
        if self._times:
            self._lines.append(self._times.item._replace(final=True))
        self._times = None
        self._let_go(list(self._logs), final=True)

    def add_file(self, role: str, text: bytes) -> None:
        """Writes a whole file, such as report.json, by a rename, so that no reader sees half of it."""
        draft = os.path.join(self.path, f".report-{os.urandom(8).hex()}")
        with self._files.trying():
            with open(draft, "xb") as file:
                file.write(text)
            name = next(filter(self._takes, other_names(role)))
            item = Item(role, name, len(text), crc32(text), os.stat(draft).st_mtime_ns, final=True)
            self._named(item)
            self._record(item)  # first, so that another node never finds it unexplained
            os.replace(draft, os.path.join(self.path, name))
        with contextlib.suppress(OSError):
            os.unlink(draft)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._ledger.path)

    def close(self, *, ok: bool) -> None:
        with self._files.trying():
            os.rename(self._ledger.path, self._ledger._replace(state="ok" if ok else "failed").path)

    def _measure(self, logs: int) -> None:
        if self._private:
            with self._files.trying():
                self._limit, self._measured = SizeLimit.in_folder(self.path, logs), time.monotonic()

    def _create(self, rank: int) -> LogFile:
        for name in other_names(role_of(rank)):
            with contextlib.suppress(FileExistsError):
                log = self._logs[rank] = LogFile(self.path, Item(role_of(rank), name), self._files)
                break
        self._lines.append(log.item)
        self._named(log.item)
        return log

    def _own(self, rank: int) -> LogFile | None:
        """Returns the log of this rank. If another has written to it, a new one takes its place."""
        old = self._logs.get(rank)
        if not old or old.is_intact():
            return old
        del self._logs[rank]
        self._files.forget(old.path)
        self._lines.append(old.item._replace(size=DISOWNED))
        log = self._create(rank)
        for data in old.remains() if log.path != old.path else ():
            log.append(data)
        return log

    def _let_go(self, ranks: Collection[int], *, final: bool) -> None:
        for rank in ranks:
            with self._files.trying():
                if log := self._own(rank):
                    self._lines.append(log.item._replace(final=final))
            self._logs.pop(rank, None)
        self._files.close()
        self._record()

    def _make_folder(self, role: str) -> str:
        """Returns the name of a folder for logs. One that has only logs, as another node's has, will do."""
        name, made = rotation.make_folder(self.path, role, _LOG)
        if made:
            self._lines.append(Item("", name))
        return name

    def _free(self, name: str) -> Iterator[str]:
        return itertools.filterfalse(lambda one: os.path.lexists(f"{self.path}/{one}"), other_names(name))

    def _takes(self, name: str) -> bool:
        """Tells whether the name is free, or has the file of another node of this job."""
        if not os.path.lexists(os.path.join(self.path, name)):
            return True
        if not self._author.meeting:
            return False
        with contextlib.suppress(OSError), plain_file(self.path, name) as file:
            for _ in range(2):  # a ledger is renamed once, which may fall between its listing and its reading
                for ledger in ledgers_in(self.path):
                    same = (author := ledger.author()) and author.meeting == self._author.meeting
                    if same and any(item.name == name and item.fits(file) for item in ledger.items()):
                        return True
        return False

    def _named(self, item: Item) -> None:
        self.names[item.role] = item.name
        if item.name != item.role:
            self._clashes.append(item.role)

    def _record(self, *items: Item) -> None:
        """Adds the waiting lines and these to the ledger, and tells the user of names that were taken."""
        lines, self._lines = [*self._lines, *items], []
        if lines:
            with self._files.trying():
                self._ledger.add(self._author, lines)
        if clashes := self._clashes:
            self._clashes = []
            more = f" So it is with {len(clashes) - 1} more." if clashes[1:] else ""
            path = os.path.join(self.path, self.names[clashes[0]])
            self._say(f"the name {clashes[0]} is taken, so rankrun's own is {path}.{more}")
