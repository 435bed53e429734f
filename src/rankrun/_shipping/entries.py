"""Describes a file, a link or a folder by its content, so that two machines can compare what they have."""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rankrun._shipping.root import OWN_PREFIX, is_within

FOLDER = "/"  # the version of every folder
LINK = "->"  # begins a link's version, before its target
OTHER_VERSIONS = "rankrun-versions"  # the folder of the files that could not take their own place
BLOCK = 256 << 10

_DIGEST = re.compile("[0-9a-f]{32}")
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY( BLOCK)?-----(\\[rn]|\s)+[\w+/-]{7}")  # also inside JSON
_UNMARKED_CACHES = {".hg", ".ipynb_checkpoints", ".nox", ".svn", ".tox", "node_modules"}
_PORTABLE = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
_LARGEST_KEY = 32 << 10
_TICK = 2 * 10**9  # of the coarsest file system's clock. Within one, a file can change and keep its time


class Entry(NamedTuple):
    path: str  # from the project's folder
    version: str
    mode: int
    size: int
    mtime: int  # in nanoseconds

    @property
    def is_file(self) -> bool:
        return is_digest(self.version)


def is_digest(version: str) -> bool:
    return bool(_DIGEST.fullmatch(version))


def short_digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:12]


def never_travels(name: str) -> bool:
    return name[:1] in "._" and (
        name.lower() == ".git" or name == "__pycache__" or name.startswith(OWN_PREFIX)
    )


def is_environment(root: str, folder: str) -> bool:
    return any(os.path.exists(os.path.join(root, folder, sign)) for sign in ("pyvenv.cfg", "conda-meta"))


def is_made_anew(root: str, folder: str) -> bool:
    """Says whether the folder is an environment or a cache, of which each machine has its own."""
    return (
        os.path.basename(folder) in _UNMARKED_CACHES
        or is_environment(root, folder)
        or os.path.exists(os.path.join(root, folder, "CACHEDIR.TAG"))
    )


def walk(
    root: str, start: str = "", skip: Callable[[str], bool] = lambda path: False
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files, links and folders below `start`, but for the folders to skip. It follows no link."""
    folders = [start]
    while folders:
        folder = folders.pop()
        prefix = folder and folder + "/"
        for found in listing_of(os.path.join(root, folder)):
            if never_travels(found.name):
                continue
            try:
                status = found.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            path = prefix + found.name
            if (kind := stat.S_IFMT(status.st_mode)) == stat.S_IFDIR:
                if skip(path):
                    continue
                folders.append(path)
            if kind in _PORTABLE:
                yield path, status


def listing_of(folder: str) -> "list[os.DirEntry[str]]":
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_tree(folder: str) -> None:
    if os.path.exists(folder):
        import shutil  # with three compression libraries, which a job that changes nothing does without

        shutil.rmtree(folder, ignore_errors=True)


def is_portable(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in _PORTABLE


class Versions:
    """Works out the entries of a folder. It reads a file again only if that may have changed."""

    def __init__(self, root: str, seen: dict[str, list[Any]]) -> None:
        self.root = root
        self.seen = seen  # for each path its stamp, its version and whether it is a private key
        self.changed = False
        self.keys: set[str] = set()  # the paths that were found to hold a private key

    def entry(self, path: str, status: os.stat_result) -> Entry | None:
        """Gives None if the file has just gone. Raises OSError."""
        mode, size = stat.S_IMODE(status.st_mode) & 0o777, status.st_size
        try:
            if stat.S_ISDIR(status.st_mode):
                return Entry(path, FOLDER, mode, 0, 0)
            if stat.S_ISLNK(status.st_mode):
                return Entry(path, LINK + self._target(path), 0, 0, 0)
            stamp, version, is_key = self.seen.get(path) or (None, "", False)
            if stamp != _stamp(status):
                version, size, is_key = _read(os.path.join(self.root, path), size)
                self.learn(path, status, version, is_key)
        except FileNotFoundError:
            return None
        if is_key:
            self.keys.add(path)
        return Entry(path, version, mode, size, status.st_mtime_ns)

    def version(self, path: str, status: os.stat_result | None) -> str:
        """Gives nothing for a file that is not there. Raises OSError."""
        if status and (seen := self.seen.get(path)) and seen[0] == _stamp(status):
            return seen[1]  # type: ignore[no-any-return]
        entry = status and self.entry(path, status)
        return entry.version if entry else ""

    def version_at(self, path: str) -> str:
        """Gives the version of what is at the path now, or nothing. Raises OSError."""
        try:
            status = os.lstat(os.path.join(self.root, path))
        except (FileNotFoundError, NotADirectoryError):
            return ""
        return self.version(path, status) if is_portable(status) else "special"

    def learn(self, path: str, status: os.stat_result, version: str, is_key: bool = False) -> None:
        if abs(time.time_ns() - status.st_mtime_ns) > _TICK:
            self.seen[path], self.changed = [_stamp(status), version, is_key], True

    def _target(self, path: str) -> str:
        """Spells a link's target so that it means the same wherever the project lies."""
        target, folder = os.readlink(os.path.join(self.root, path)), os.path.dirname(path)
        if os.path.normpath(os.path.join(folder, target)).partition("/")[0] not in ("", ".."):
            return target
        whole = os.path.normpath(os.path.join(self.root, folder, target))
        return (
            os.path.relpath(whole, os.path.join(self.root, folder)) if is_within(whole, self.root) else whole
        )


def _stamp(status: os.stat_result) -> int:
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _read(file: str, size: int) -> tuple[str, int, bool]:
    """Reads no more than the size, so that a log that grows meanwhile keeps this version as its start."""
    digest, left, data = hashlib.sha256(), size, b""
    with open(file, "rb", buffering=0) as stream:
        while left and (data := stream.read(min(left, BLOCK))):
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()[:32], size - left, size < _LARGEST_KEY and bool(_PRIVATE_KEY.search(data))


def load(file: str) -> dict[str, Any]:
    """Reads what `save` wrote. A file that is missing, or that a crash has emptied, holds nothing."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(file, "rb") as stream:
        return dict(json.load(stream))
    return {}


def save(file: str, content: dict[str, Any]) -> None:
    draft = f"{file}.{os.urandom(4).hex()}.draft"
    try:
        with open(draft, "w", encoding="ascii") as stream:
            stream.write(json.dumps(content))
        os.replace(draft, file)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
