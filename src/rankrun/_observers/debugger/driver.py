"""Gives the terminal to one rank's debugger at a time, and stops the job's clock meanwhile.

a rank says   if it has the turn                            otherwise
enter         it is granted again, after a step             it queues, or is refused without a terminal
write, read   the terminal shows the text, or gives a line
step          it keeps the turn for a moment
leave         the next in the queue gets the turn
quit          the job ends as interrupted
"""

import contextlib
import os

from rankrun._base.files import write_all
from rankrun._driver.observing import AttemptEnded, JobView, Observer
from rankrun._observers.debugger.messages import Debugger
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Exited

# A rank that steps keeps its turn this long. Its step may need a rank that waits for a turn.
_STEP_TIME = 1.5


class Debugging:
    def __init__(self, job: JobView, terminal: str | None = None) -> None:
        self._job, self._terminal = job, terminal
        self._fd = -1  # open, and the job's timers paused, while any rank has or wants a turn
        self._holder: int | None = None
        self._queue: dict[int, str] = {}  # with where each has stopped
        self._stepping: Timer | None = None
        self._typed = b""
        self._refused = False
        job.subscribe({Debugger: self._hear, Exited: self._exited, AttemptEnded: lambda _: self._close()})

    def _hear(self, message: Debugger) -> None:
        if not self._job.decides:  # the coordinator's clock would go on
            why = "where each node runs its own rankrun, only the first node's ranks can be debugged"
            self._job.send(Debugger(message.rank, "refused", why))
        elif message.event == "enter":
            self._enter(message.rank, message.text)
        elif message.rank == self._holder:
            self._serve(message)

    def _exited(self, exited: Exited) -> None:
        self._queue.pop(exited.rank, None)
        if exited.rank == self._holder:
            self._next()

    def _close(self) -> None:
        self._queue.clear()
        self._refused, self._typed = False, b""
        self._next()

    def _enter(self, rank: int, place: str) -> None:
        if rank == self._holder:
            self._stop_listening()
            return self._grant(rank)
        if self._fd < 0 and not self._open():
            if not self._refused:
                stop = f"its breakpoint at {place}" if place else "the debugger"
                self._job.note(f"rank {rank} goes on past {stop}: standard input is not a terminal.")
            self._refused = True
            return self._job.send(Debugger(rank, "refused"))
        self._queue[rank] = place
        if self._holder is None:
            self._next()

    def _serve(self, message: Debugger) -> None:
        if message.event == "write":
            self._write(message.text)
        elif message.event == "read":
            self._listen()
        elif message.event == "step":
            self._stepping = self._job.loop.later(_STEP_TIME, self._next)
        elif message.event == "leave":
            self._next()
        elif message.event == "quit":
            self._job.conclude("interrupted", [])
            self._job.send(Debugger(message.rank, "end"))
            self._close()

    def _open(self) -> bool:
        """Opens the terminal anew, so that nothing changes for those who share standard input."""
        try:
            fd = os.open(self._terminal or os.ttyname(0), os.O_RDWR | os.O_NOCTTY)
        except OSError:
            try:  # after su, the terminal's file is another user's
                fd = os.dup(0) if os.isatty(0) else -1
            except OSError:
                return False
        with contextlib.suppress(OSError):
            if fd >= 0 and os.tcgetpgrp(fd) not in (0, os.getpgrp()):
                os.close(fd)  # in the background, reading would stop this process
                return False
        self._fd = fd
        if fd >= 0:
            self._job.pause(True)
        return fd >= 0

    def _next(self) -> None:
        self._stop_listening()
        self._holder = next(iter(self._queue), None)
        if self._holder is not None:
            del self._queue[self._holder]
            self._grant(self._holder, announce=True)
        elif self._fd >= 0:
            self._job.loop.close_fd(self._fd)
            self._fd = -1
            self._job.pause(False)

    def _grant(self, rank: int, announce: bool = False) -> None:
        def granted() -> None:
            if rank != self._holder:
                return
            if announce:
                host = self._job.ranks[rank].host
                self._write(
                    f"rankrun: rank {rank} on {host} is in the debugger; c goes on, q ends the job.\n"
                )
            self._job.send(Debugger(rank, "granted"))

        self._job.sync(granted)  # what the rank printed comes before its prompt

    def _listen(self) -> None:
        line, end, rest = self._typed.partition(b"\n")
        if end:
            self._typed = rest
            self._answer("line", f"{line.decode(errors='replace')}\n")
        else:
            self._job.loop.on_readable(self._fd, self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._fd, 4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._typed += data.replace(b"\r", b"\n")
        if data:
            self._listen()
        else:
            self._write("\n")
            self._answer("end")

    def _answer(self, event: str, text: str = "") -> None:
        assert self._holder is not None
        self._stop_listening()
        self._job.send(Debugger(self._holder, event, text))

    def _stop_listening(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        if self._fd >= 0:
            self._job.loop.on_readable(self._fd, None)

    def _write(self, text: str) -> None:
        data, console = text.encode(errors="backslashreplace"), self._job.console
        if streams := [stream for stream in (1, 2) if console.terminals[stream - 1]]:
            return console.raw(streams[0], data)
        with contextlib.suppress(OSError):
            write_all(self._fd, data)


DEBUGGER = Observer(Debugging, Debugger.__module__, rank="rankrun._observers.debugger.shims.breakpoint_hook")
