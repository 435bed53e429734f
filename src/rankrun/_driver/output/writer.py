"""Writes to the user's standard output or error from a thread, so that a slow reader stalls nothing."""

import codecs
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TextIO

_PIECE = 64 << 10


class Writer:
    """Writes to one file, which may be both streams. It calls `on_progress` from its own thread."""

    def __init__(self, stream: TextIO | None, on_progress: Callable[[], object]) -> None:
        self.reader_gone = False
        self.error = ""
        self.progressed = time.monotonic()
        self._stream, self._on_progress = stream, on_progress
        self._fd = descriptor_of(stream)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._queue: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._given = self._written = 0
        self._closed = False
        self.terminal = self._fd is not None and os.isatty(self._fd)
        threading.Thread(target=self._run, name="rankrun output", daemon=True).start()

    @property
    def backlog(self) -> int:
        """Counts the bytes that are not written yet."""
        return self._given - self._written

    @property
    def columns(self) -> int:
        """Gives the terminal's width, or 0 if it is no terminal."""
        try:
            return (os.get_terminal_size(self._fd or 1).columns or 80) if self.terminal else 0
        except OSError:
            return 80

    def write(self, data: bytes) -> None:
        with self._changed:
            if not self.backlog:
                self.progressed = time.monotonic()
            self._queue.append(data)
            self._given += len(data)
            self._changed.notify()

    def close(self) -> None:
        """Ends the thread, and drops what it has not written."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                data = b"".join(self._queue)
                self._queue.clear()
            try:
                if self._stream and not self.reader_gone and not self.error:
                    self._put(self._stream, data)
            except BrokenPipeError:
                self.reader_gone = True
            except (OSError, ValueError) as error:
                self.error = getattr(error, "strerror", None) or str(error)
            self._written += len(data)
            self._on_progress()

    def _put(self, stream: TextIO, data: bytes) -> None:
        if self._fd is None:
            stream.write(self._decoder.decode(data))
            stream.flush()
            return
        view = memoryview(data)
        while view and not self._closed:
            try:
                view = view[os.write(self._fd, view[:_PIECE]) :]
            except BlockingIOError:  # another process that shares the file has made it non-blocking
                select.select([], [self._fd], [], 1)
            else:
                self.progressed = time.monotonic()


def descriptor_of(stream: TextIO | None) -> int | None:
    """Returns the descriptor, or None for a stream put in place of the real one, as a notebook's is."""
    try:
        return stream.fileno() if stream and id(stream) in map(id, (sys.__stdout__, sys.__stderr__)) else None
    except (OSError, ValueError):
        return None
