"""Rotates and writes the one log of a launch, or copies a job script's log to standard output."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rankrun._base.errors import UsageError
from rankrun._base.files import Appender, added_to, write_all
from rankrun._driver.api import LineMerger, Logs, OutputSink

_POLL = 0.1


def rotate(log: str, limit: int) -> None:
    """Moves run.log to run.1.log, and so on. `limit` counts the log that is about to be written."""
    path = Path(log)
    numbered = re.compile(rf"{re.escape(path.stem)}\.([1-9][0-9]*){re.escape(path.suffix)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        if path.parent == Path("/dev") or (path.exists() and not path.is_file()):
            return  # a device or a pipe
        old = {
            int(found[1]): file for file in path.parent.iterdir() if (found := numbered.fullmatch(file.name))
        }
        if path.exists():
            old[0] = path
        for index in sorted(old, reverse=True):
            if index == limit - 1:
                old[index].unlink()
            elif index < limit:
                old[index].replace(path.with_name(f"{path.stem}.{index + 1}{path.suffix}"))
    except OSError as error:
        raise _unwritable(log, error) from None


class Log(OutputSink):
    """Takes the ranks' output as whole lines."""

    captures = True

    def __init__(self, path: str, *, labelled: bool) -> None:
        self._path, self._labelled = path, labelled
        self._file = Appender(self._warn)
        self._logs: Logs | None = None  # while a job runs
        self._merger = LineMerger(terminal=False, alone=not labelled)
        try:
            with open(path, "wb"):  # a pipe's reader must not see its end in between
                self._write(b"")
        except OSError as error:
            raise _unwritable(path, error) from None

    def open(self, logs: Logs) -> None:
        """Leaves the writing to the job's disk thread, until the job ends."""
        self._logs, outside = logs, self._file
        self._file = Appender(partial(logs.lose, self._path))

        def detach() -> None:
            self.add()
            logs.disk.do(self._file.close)
            self._logs, self._file = None, outside

        logs.at_end.append(detach)

    def write(self, rank: int, stream: int, data: bytes) -> None:
        label = b"[rank %d] " % rank if self._labelled else b""
        self._write(self._merger.feed((rank, stream), label, data))
        if b"\r" in data:  # a progress bar's line may never end
            self._write(self._merger.show_stale(0))

    def add(self, *lines: str) -> None:
        text = "".join(f"{line}\n" for line in lines)
        self._write(self._merger.flush() + self._merger.end_row() + os.fsencode(text))

    def close(self) -> None:
        self.add()
        self._file.close()

    def _write(self, data: bytes) -> None:
        if self._logs:
            self._logs.disk.feed(self._file.append, self._path, data)
        else:
            self._file.append(self._path, data)

    def _warn(self, error: OSError) -> None:
        print(f"rankrun: cannot write {self._path} ({error.strerror}). The job goes on.", file=sys.stderr)


@contextlib.contextmanager
def shown_log() -> Iterator[str]:
    """Gives a file in the shared folder and shows it as it grows. A job script can log only to a file."""
    try:
        holder = tempfile.TemporaryDirectory(prefix=".rankrun-", dir=".", ignore_cleanup_errors=True)
    except OSError as error:
        raise _unwritable("the working folder", error) from None
    with holder as folder:
        path, over = os.path.join(os.path.basename(folder), "run.log"), threading.Event()
        errors: list[OSError] = []
        follower = threading.Thread(target=_follow, args=(path, over, errors), daemon=True)
        follower.start()
        try:
            yield path
        finally:
            over.set()
            follower.join()
        if errors and not isinstance(errors[0], BrokenPipeError):
            raise RuntimeError(f"could not write the log to standard output ({errors[0].strerror}).")


def _follow(path: str, over: threading.Event, errors: list[OSError]) -> None:
    shown, last = 0, False
    while not last:
        last = over.wait(_POLL)
        with contextlib.suppress(OSError):
            for data in added_to(path, shown):
                shown += len(data)
                try:
                    write_all(1, data)
                except OSError as error:
                    return errors.append(error)


def _unwritable(log: str, error: OSError) -> UsageError:
    return UsageError(f"cannot write the log in {log} ({error.strerror}). Give --log a writable file.")
