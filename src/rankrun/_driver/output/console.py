"""Shows a job's output on the user's standard output and error.

It tells the driver when a slow reader has room for more, and when a reader has gone or a write has failed.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable

from rankrun._driver.output.lines import LineMerger
from rankrun._driver.output.writer import Writer, descriptor_of
from rankrun._wire.loop import Loop, Timer

_FULL = 1 << 20  # bytes that may wait for a reader before the ranks must
_STALE = 0.1  # seconds after which an unfinished line may be shown
_STALLED = 2.0  # seconds without progress after which a reader may be given up


class Console:
    """Stands for both streams during one job.

    It is made on the caller's thread, to whose notebook cell the output belongs, and used on the driver's.
    """

    def __init__(
        self, loop: Loop, *, alone: bool, on_reader_gone: Callable[[], object], on_error: Callable[[], object]
    ) -> None:
        self.given_up = False  # on a reader of standard output that took nothing
        self._loop, self._on_reader_gone, self._on_error = loop, on_reader_gone, on_error
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        out = Writer(sys.stdout, self._wake)
        err = out if _same_file() else Writer(sys.stderr, self._wake)
        self._writers = {1: out, 2: err}
        self._mergers = {writer: LineMerger(terminal=writer.terminal, alone=alone) for writer in (out, err)}
        self._stale: Timer | None = None
        self._waiting: list[Callable[[], object]] = []
        self._on_flushed: Callable[[], object] | None = None
        self._gives_up = self._warned = False

    @property
    def terminals(self) -> list[int]:
        """Gives the columns of standard output and error; 0 for one that is no terminal."""
        return [writer.columns for writer in self._writers.values()]

    @property
    def reader_gone(self) -> bool:
        return any(writer.reader_gone for writer in self._mergers)

    @property
    def error(self) -> str:
        """Says why standard output could not be written. A reader that has gone is no error."""
        return self._writers[1].error

    def show(self, rank: int, stream: int, label: bytes, data: bytes) -> None:
        """Shows a piece of a rank's output, with the label before each line."""
        writer = self._writers[stream]
        self._write(writer, self._mergers[writer].feed((rank, stream), label, data))
        if not self._stale and self._mergers[writer].holding:
            self._stale = self._loop.later(_STALE, self._show_stale)

    def note(self, text: str) -> None:
        """Shows rankrun's own words, as whole lines on standard error."""
        writer = self._writers[2]
        data = f"{text}\n".encode(errors="backslashreplace")
        self._write(writer, self._mergers[writer].feed("rankrun", b"", data))

    def raw(self, stream: int, data: bytes) -> None:
        """Writes the bytes at once and as they are, for a dialogue with the user."""
        writer = self._writers[stream]
        self._write(writer, self._mergers[writer].end_row() + data)

    def when_room(self, callback: Callable[[], object]) -> None:
        """Calls back once the readers are close enough behind for more output to be taken."""
        if self._full:
            self._waiting.append(callback)
        else:
            callback()

    def end_lines(self, *, words_follow: bool) -> None:
        """Shows the lines that the ranks, which have ended, left unfinished."""
        for writer, merger in self._mergers.items():
            self._write(writer, merger.flush())
            if writer.terminal or (words_follow and writer is self._writers[2]):
                self._write(writer, merger.end_row())

    def end_attempt(self) -> None:
        """Ends the lines that stopped ranks left unfinished, so that their successors start new ones."""
        for writer, merger in self._mergers.items():
            self._write(writer, merger.flush() + merger.end_row())

    def when_flushed(self, on_flushed: Callable[[], object]) -> None:
        """Calls back once everything is written, or has been given up."""
        self._on_flushed = on_flushed
        self._progress()

    def close(self) -> None:
        """Ends the writers' threads, and drops what they have not written."""
        if self._stale:
            self._stale.cancel()
        for writer in self._mergers:
            writer.close()

    def give_up_if_stalled(self) -> None:
        """Stops waiting, from now on, for a reader that takes nothing."""
        self._gives_up = True
        self._progress()

    @property
    def _full(self) -> bool:
        return any(writer.backlog > _FULL for writer in self._mergers)

    def _write(self, writer: Writer, data: bytes) -> None:
        if data:
            writer.write(data)

    def _show_stale(self) -> None:
        for writer, merger in self._mergers.items():
            self._write(writer, merger.show_stale(time.monotonic()))
        again = any(merger.holding and writer.terminal for writer, merger in self._mergers.items())
        self._stale = self._loop.later(_STALE, self._show_stale) if again else None

    def _wake(self) -> None:
        self._loop.post(self._progress)

    def _progress(self) -> None:
        """Acts on what the writers have done since the last call."""
        if self.reader_gone:
            self._on_reader_gone()
        if any(writer.error for writer in self._mergers):
            self._on_error()
        if self.error and not self._warned and not self._on_flushed:
            self._warned = True
            why = f"cannot write to standard output ({self.error})"
            self.note(f"rankrun: {why}. The job goes on, but will count as failed.")
        while self._waiting and not self._full:
            self._waiting.pop()()
        if not self._on_flushed:
            return
        behind = [writer for writer in self._mergers if writer.backlog]
        if self._gives_up:
            behind = [writer for writer in behind if time.monotonic() - writer.progressed < _STALLED]
            if behind:
                self._loop.later(_STALE, self._progress)
        if not behind:
            self.given_up |= bool(self._writers[1].backlog)
            on_flushed, self._on_flushed = self._on_flushed, None
            on_flushed()


def _same_file() -> bool:
    """Tells whether both streams lead to one file. They then share a writer, which keeps their order."""
    out, err = descriptor_of(sys.stdout), descriptor_of(sys.stderr)
    try:
        return out is not None and err is not None and os.path.sameopenfile(out, err)
    except OSError:
        return False
