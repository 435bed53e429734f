"""Writes and follows the files that grow while a job runs, which may be thousands and may lie on NFS."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator

_MOST_OPEN = 64


def write_all(fd: int, data: bytes) -> None:
    """Writes all of the data, of which one os.write may take only a part."""
    while data:
        data = data[os.write(fd, data) :]


def added_to(path: str, offset: int) -> Iterator[bytes]:
    """Yields what a file has past the offset. Opening it anew makes NFS look for another node's writes."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        while data := file.read(1 << 20):
            yield data


def other_names(name: str) -> Iterator[str]:
    """Yields the name, and then ever more to use if it is taken: a.log, a.rankrun.log, a.rankrun-2.log."""
    stem, suffix = os.path.splitext(name)
    yield name
    yield f"{stem}.rankrun{suffix}"
    yield from (f"{stem}.rankrun-{number}{suffix}" for number in itertools.count(2))


class Appender:
    """Appends to any number of files, and keeps a few open. A failing disk costs one warning, not the job."""

    def __init__(self, warn: Callable[[OSError], object]) -> None:
        self._warn: Callable[[OSError], object] | None = warn
        self._fds: dict[str, int] = {}

    def append(self, path: str, data: bytes) -> None:
        with self.trying():
            write_all(self.descriptor(path, os.O_CREAT), data)

    def descriptor(self, path: str, flags: int) -> int:
        """Returns a descriptor for appending, which is good until the next call. Raises OSError."""
        if path not in self._fds or flags & os.O_EXCL:
            if len(self._fds) >= min(_MOST_OPEN, os.sysconf("SC_OPEN_MAX") // 4):
                self.forget(next(iter(self._fds)))
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o666)
            self.forget(path)
            self._fds[path] = fd
        return self._fds[path]

    def forget(self, path: str) -> None:
        """Closes the file if it is open, so that the next use opens whatever has that path then."""
        if path in self._fds:
            with self.trying():
                os.close(self._fds.pop(path))

    def close(self) -> None:
        """Closes every file. A later append opens its file again."""
        for path in list(self._fds):
            self.forget(path)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Swallows an OSError, and warns of the first one only."""
        try:
            yield
        except OSError as error:
            warn, self._warn = self._warn, None
            if warn:
                warn(error)
