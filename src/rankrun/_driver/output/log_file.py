"""Writes one rank's log, notices when another has written to it, and can keep it to a size.

A log that the user did not ask for only repeats the console, and must not fill the home folder's disk.
"""

import contextlib
import os
import stat
from binascii import crc32
from collections.abc import Iterator
from typing import NamedTuple

from rankrun._base.files import Appender
from rankrun._records.cuts import Cut
from rankrun._records.ledger import Item, plain_file

_ALL_LOGS = 64 << 20  # bytes that the logs of a job share
_EACH_LOG = (256 << 10, 16 << 20)  # the least and the most that one gets of those
_LEFT_FREE = 1 << 30  # on a disk that is nearly full
_BLOCK = 4096
_REMEMBERED = 256  # bytes of a log's end, by which it is recognised


class SizeLimit(NamedTuple):
    """Says how large one log may grow, if it only repeats the console."""

    size: int

    @classmethod
    def in_folder(cls, folder: str, logs: int) -> "SizeLimit":
        logs, disk = max(logs, 1), os.statvfs(folder)
        size = min(max(_ALL_LOGS // logs, _EACH_LOG[0]), _EACH_LOG[1])
        if disk.f_blocks:  # not every file system tells
            free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
            size = min(size, max((free - min(_LEFT_FREE, total // 2)) // 2, free // 100) // logs)
        return cls(max(size, _BLOCK))

    @property
    def part(self) -> int:
        """Gives how much of the start and of the end a cut keeps. The rest is room to grow."""
        return self.size // 4


class LogFile:
    """Creates a log and adds to it, keeping `item` true of what it wrote. Its methods raise OSError."""

    def __init__(self, folder: str, item: Item, files: Appender) -> None:
        self.path = os.path.join(folder, item.name)
        self._folder, self._files = folder, files
        found = os.fstat(files.descriptor(self.path, os.O_CREAT | os.O_EXCL))
        self.item, self._inode = item._replace(mtime=found.st_mtime_ns), found.st_ino
        self._end = b""
        self._cut: Cut | None = None

    def is_intact(self) -> bool:
        """Tells whether the file at the path is still as this object left it."""
        try:
            found = os.lstat(self.path)
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(found.st_mode) or found.st_size != self.item.size:
            return False
        if found.st_ino != self._inode:
            self._inode = found.st_ino
            self._files.forget(self.path)
        if found.st_mtime_ns == self.item.mtime:
            return True
        with open(self.path, "rb") as file:  # a file server may set the time after the write has returned
            file.seek(found.st_size - len(self._end))
            return bool(self._end) and file.read() == self._end

    def remains(self) -> Iterator[bytes]:
        """Yields what this object wrote, if another has only added to that."""
        with contextlib.suppress(OSError), plain_file(self._folder, self.item.name) as file:
            left = self.item.size if self.item.is_start_of(file) else 0
            file.seek(0)
            while data := file.read(min(left, 1 << 20)):
                left -= len(data)
                yield data

    def append(self, data: bytes) -> None:
        fd = self._files.descriptor(self.path, os.O_NOFOLLOW)
        while data:
            count = 0
            try:
                count = os.write(fd, data)
            finally:  # a write that fails changes the file's time too
                self._count(data[:count], os.fstat(fd))
            data = data[count:]

    def plan_cut(self, limit: SizeLimit) -> bool:
        """Chooses where the start ends. True if that is a new place, which a reader must learn first."""
        cuts = self.item.cuts
        if cuts and cuts[-1] <= 2 * limit.part:
            return False
        self.item = self.item._replace(cuts=(*cuts, limit.part))
        return True

    def cut(self, data: bytes, limit: SizeLimit) -> None:
        """Appends, and leaves out the middle. The file is replaced, so no reader sees half a cut."""
        offset, size, old = self.item.cuts[-1], self.item.size, self._cut
        total = size + len(data) + (old.left_out - len(old.line) if old else 0)
        with open(self.path, "rb") as file:
            start = file.read(offset)
            start += data[: offset - len(start)]
            file.seek(max(size + len(data) - limit.part, old.offset + len(old.line) if old else 0))
            end = file.read() + data[-limit.part :]
        end = end[end.find(b"\n", 0, min(_BLOCK, len(end) // 2)) + 1 :]
        cut = Cut(offset, total - offset - len(end))
        self.replace(start, cut.line, end)
        self._cut = cut

    def replace(self, *pieces: bytes) -> None:
        draft = os.path.join(self._folder, f".{self.item.name}")
        try:
            with open(draft, "wb") as out:
                out.writelines(pieces)
            os.replace(draft, self.path)
        except OSError:
            os.unlink(draft)
            raise
        self._files.forget(self.path)
        self._end, self.item = b"", self.item._replace(size=0, crc=0)
        found = os.stat(self.path)
        for piece in pieces:
            self._count(piece, found)

    def _count(self, data: bytes, found: os.stat_result) -> None:
        size, crc = self.item.size + len(data), crc32(data, self.item.crc)
        self.item = self.item._replace(size=size, crc=crc, mtime=found.st_mtime_ns)
        self._end = (self._end + data[-_REMEMBERED:])[-_REMEMBERED:]
