"""Moves the bytes of files. They wait in a staging folder, each under its version, until they are whole.

So no half-written file is ever in use, equal files travel once, and a broken transfer goes on where it was.
"""

import contextlib
import errno
import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from rankrun._shipping.entries import BLOCK, FOLDER, LINK, Entry, listing_of, remove_tree
from rankrun._shipping.line import CargoLine, packed
from rankrun._shipping.messages import Bytes, Wanted
from rankrun._shipping.root import OWN_PREFIX

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def send_files(line: CargoLine, root: str, wanted: bytes, sources: Mapping[str, str]) -> None:
    """Answers a Wanted. A file that has shrunk or gone is made up with zeros, which its receiver notices."""
    block = bytearray()
    for path, offset, size in json.loads(wanted):
        try:
            fd = os.open(os.path.join(root, sources.get(path, path)), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            fd = os.open(os.devnull, os.O_RDONLY)
        try:
            while count := min(size - offset, BLOCK - len(block)):
                data = os.pread(fd, count, offset) or bytes(count)
                block += data
                offset += len(data)
                if len(block) == BLOCK:
                    line.send(Bytes(), bytes(block))
                    block.clear()
        finally:
            os.close(fd)
    if block:
        line.send(Bytes(), bytes(block))


class Staging:
    """A folder of files that have come, on the file system of the place where they belong."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def receive(self, line: CargoLine, entries: Iterable[Entry]) -> list[Entry]:
        """Asks for these files, and gives those that proved to have changed. Raises OSError or LineCut."""
        distinct = list({entry.version: entry for entry in entries}.values())
        sizes = {found.name: found.stat().st_size for found in listing_of(self.folder)}
        offsets = [min(sizes.get(entry.version, 0), entry.size) for entry in distinct]
        line.send(
            Wanted(), packed([[it.path, at, it.size] for it, at in zip(distinct, offsets, strict=True)])
        )
        if distinct:
            make_ignored_folder(self.folder, 0o700)
        self._line, self._block = line, memoryview(b"")
        unsteady = []
        for entry, offset in zip(distinct, offsets, strict=True):
            try:
                if not self._take(entry, offset):
                    unsteady.append(entry)
                    os.unlink(os.path.join(self.folder, entry.version))
            except OSError as error:
                if error.errno in NO_ROOM:
                    self.remove()  # or the disk would stay full
                raise OSError(error.errno, error.strerror, entry.path) from None
        return unsteady

    def remove(self) -> None:
        remove_tree(self.folder)

    def _take(self, entry: Entry, offset: int) -> bool:
        digest, file = hashlib.sha256(), os.path.join(self.folder, entry.version)
        with open(file, "r+b" if offset else "wb") as stream:
            if offset:
                stream.truncate(offset)
                while earlier := stream.read(BLOCK):
                    digest.update(earlier)
            while offset < entry.size:
                self._block = self._block or memoryview(self._line.receive(Bytes)[1])
                data, self._block = self._block[: entry.size - offset], self._block[entry.size - offset :]
                stream.write(data)
                digest.update(data)
                offset += len(data)
        return digest.hexdigest().startswith(entry.version)


class Placer:
    """Puts entries in their places, each in one step. Of equal files the last takes the staged one itself."""

    def __init__(self, staged: Collection[tuple[Entry, Staging]]) -> None:
        self._uses = Counter(entry.version for entry, _ in staged)
        self._stagings = {entry.version: staging for entry, staging in staged}

    def place(self, entry: Entry, file: str) -> None:
        if entry.version == FOLDER:
            return os.makedirs(file, entry.mode & 0o777 | 0o700, exist_ok=True)
        draft = os.path.join(os.path.dirname(file), OWN_PREFIX + os.urandom(4).hex())
        try:
            if entry.is_file:
                self._place_file(entry, file, draft)
            else:
                os.symlink(entry.version.removeprefix(LINK), draft)
                os.replace(draft, file)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def _place_file(self, entry: Entry, file: str, draft: str) -> None:
        source = os.path.join(self._stagings[entry.version].folder, entry.version)
        self._uses[entry.version] -= 1
        if not self._uses[entry.version]:
            try:
                return _move(entry, source, file)
            except OSError as error:
                os.chmod(source, 0o600)
                if error.errno != errno.EXDEV:  # another file system is mounted there
                    raise
        import shutil

        _move(entry, shutil.copyfile(source, draft), file)


def _move(entry: Entry, source: str, file: str) -> None:
    os.chmod(source, entry.mode & 0o777)
    os.utime(source, ns=(entry.mtime, entry.mtime))
    os.replace(source, file)


def make_ignored_folder(folder: str, mode: int = 0o777) -> None:
    """Makes a folder that git passes over."""
    os.makedirs(folder, mode, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(os.path.join(folder, ".gitignore"), "xb") as stream:
        stream.write(b"*\n")


def trouble_with(error: OSError) -> str:
    """Words a failed read or write, with its file."""
    file = error.filename2 or error.filename
    return f"{file}: {error.strerror}" if file else str(error.strerror)
