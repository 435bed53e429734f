"""Writes and follows the files that grow while a job runs."""

import contextlib
import os
from collections.abc import Callable, Iterator

_MOST_OPEN = 64


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def added_to(path: str, offset: int) -> Iterator[bytes]:
    """What a file has past the offset. It is opened anew, which makes NFS look for another node's writes."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        while data := file.read(1 << 20):
            yield data


class Appender:
    """For any number of files, of which a few stay open. A disk that fails costs one warning, not the job."""

    def __init__(self, warn: Callable[[OSError], object]) -> None:
        self._warn: Callable[[OSError], object] | None = warn
        self._fds: dict[str, int] = {}

    def append(self, path: str, data: bytes) -> None:
        with self.trying():
            if path not in self._fds:
                if len(self._fds) >= min(_MOST_OPEN, os.sysconf("SC_OPEN_MAX") // 4):
                    os.close(self._fds.pop(next(iter(self._fds))))
                self._fds[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            write_all(self._fds[path], data)

    def close(self) -> None:
        """It can still be used afterwards."""
        while self._fds:
            with self.trying():
                os.close(self._fds.popitem()[1])

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn, self._warn = self._warn, None
            if warn:
                warn(error)
