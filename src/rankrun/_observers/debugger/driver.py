"""Gives the terminal to one rank's debugger at a time."""

import contextlib
import os
from typing import TYPE_CHECKING

from rankrun._base.files import write_all
from rankrun._observers.diagnosis.messages import Debugger
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Exited, Message

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

# A rank that steps keeps its turn this long. Its step may need a rank that waits for a turn.
_STEP_TIME = 1.5

# For a front door that has taken standard input away from the terminal, as pytest's capture does.
terminal_name: str | None = None


class Debugging:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._fd = -1  # open, and the job's timers paused, while any rank has or wants a turn
        self._holder: int | None = None
        self._queue: dict[int, str] = {}  # with where each has stopped
        self._stepping: Timer | None = None
        self._typed = b""
        self._refused = False

    def hear(self, message: Message, payload: bytes) -> None:
        if isinstance(message, Exited):
            self._queue.pop(message.rank, None)
            if message.rank == self._holder:
                self._next()
        elif isinstance(message, Debugger) and self._attempt.is_own(message.rank):
            if message.event == "enter":
                self._enter(message.rank, message.text)
            elif message.rank == self._holder:
                self._serve(message)

    def close(self) -> None:
        self._queue.clear()
        self._next()

    def _enter(self, rank: int, place: str) -> None:
        if rank == self._holder:
            self._stop_listening()
            return self._grant(rank)
        if self._fd < 0 and not self._open():
            if not self._refused:
                stop = f"its breakpoint at {place}" if place else "the debugger"
                self._attempt.note(f"rank {rank} goes on past {stop}: standard input is not a terminal.")
            self._refused = True
            return self._attempt.send(Debugger(rank, "refused"))
        self._queue[rank] = place
        if self._holder is None:
            self._next()

    def _serve(self, message: Debugger) -> None:
        if message.event == "write":
            self._write(message.text)
        elif message.event == "read":
            self._listen()
        elif message.event == "step":
            self._stepping = self._attempt.loop.later(_STEP_TIME, self._next)
        elif message.event == "leave":
            self._next()
        elif message.event == "quit":
            self._attempt.conclude("interrupted", [])
            self._attempt.send(Debugger(message.rank, "end"))
            self.close()

    def _open(self) -> bool:
        """Anew, so that nothing changes for those who share standard input."""
        try:
            fd = os.open(terminal_name or os.ttyname(0), os.O_RDWR | os.O_NOCTTY)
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
            self._attempt.pause()
        return fd >= 0

    def _next(self) -> None:
        self._stop_listening()
        self._holder = next(iter(self._queue), None)
        if self._holder is not None:
            del self._queue[self._holder]
            self._grant(self._holder, announce=True)
        elif self._fd >= 0:
            self._attempt.loop.close_fd(self._fd)
            self._fd = -1
            self._attempt.resume()

    def _grant(self, rank: int, announce: bool = False) -> None:
        def granted() -> None:
            if rank != self._holder:
                return
            if announce:
                host = self._attempt.ranks[rank].host
                self._write(
                    f"rankrun: rank {rank} on {host} is in the debugger; c goes on, q ends the job.\n"
                )
            self._attempt.send(Debugger(rank, "granted"))

        self._attempt.stage.sync(granted)  # what the rank printed comes before its prompt

    def _listen(self) -> None:
        line, end, rest = self._typed.partition(b"\n")
        if end:
            self._typed = rest
            self._answer("line", f"{line.decode(errors='replace')}\n")
        else:
            self._attempt.loop.on_readable(self._fd, self._read)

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
        self._attempt.send(Debugger(self._holder, event, text))

    def _stop_listening(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        if self._fd >= 0:
            self._attempt.loop.on_readable(self._fd, None)

    def _write(self, text: str) -> None:
        data, console = text.encode(errors="backslashreplace"), self._attempt.console
        if streams := [stream for stream in (1, 2) if console.terminals[stream - 1]]:
            return console.raw(streams[0], data)
        with contextlib.suppress(OSError):
            write_all(self._fd, data)
