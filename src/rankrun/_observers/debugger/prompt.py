"""pdb for a rank, on the terminal of whoever started the job."""

import bdb
import os
import pdb
import sys
from itertools import takewhile
from queue import SimpleQueue
from threading import RLock
from types import FrameType, TracebackType
from typing import Any

from rankrun._model.stacks import is_ours
from rankrun._observers.debugger.messages import Debugger
from rankrun._rank.exit import flush_streams
from rankrun._rank.link import AgentLink

_one_thread = RLock()


class _Terminal:
    """Stands for standard input and output."""

    encoding = "utf-8"

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._answers: SimpleQueue[Any] = SimpleQueue()

    def tell(self, event: str, text: str = "") -> None:
        self._link.send(Debugger(self._link.rank, event, text))

    def ask(self, event: str, text: str = "") -> Debugger:
        self._link.handlers[Debugger] = lambda answer, _: self._answers.put(answer)
        self.tell(event, text)
        answer: Debugger = self._answers.get()
        return answer

    def take(self, place: str) -> bool:
        """Waits for this rank's turn."""
        link = self._link
        why = "only the rank's own process can be debugged, not one that it forked"
        if link.in_rank:
            answer = self.ask("enter", place)
            if not (why := answer.text):
                return answer.event == "granted"
        print(f"rankrun: rank {link.rank} goes on past its breakpoint at {place}: {why}.", file=sys.stderr)
        return False

    def write(self, text: str) -> int:
        for start in range(0, len(text), 1 << 16):
            self.tell("write", text[start : start + (1 << 16)])
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        try:
            return self.ask("read").text
        except KeyboardInterrupt:
            return ""  # pdb would prompt again, but Ctrl-C is ending the job


class _Pdb(pdb.Pdb):
    """Has the terminal only while it is stopped, so that a step may wait for a rank that needs a turn."""

    def __init__(self, link: AgentLink) -> None:
        self._terminal = _Terminal(link)
        file: Any = self._terminal
        super().__init__(stdin=file, stdout=file, nosigint=True, skip=["rankrun._*"])
        self.prompt = f"(Pdb rank {link.rank}) "
        self._continued = self._ended = False

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with _one_thread:
            flush_streams()
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
            if not self._terminal.take(place):
                return self.set_continue()
            self._continued = False
            try:
                super().interaction(frame, traceback)
            finally:
                if not self._ended:
                    self._terminal.tell("leave" if self._continued or not frame else "step")
            if self._ended:
                # Answered once the job is being stopped, so that nothing from here on counts as a failure.
                self._terminal.ask("quit")
                raise SystemExit(1)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[Any], int]:
        """Without the frames that started the program."""
        stack, index = super().get_stack(f, t)
        outer = len(list(takewhile(lambda entry: is_ours(entry[0].f_code.co_filename), stack[:index])))
        return stack[outer:], index - outer

    def set_continue(self) -> None:
        self._continued = True
        super().set_continue()

    def set_quit(self) -> None:
        self._ended = True
        super().set_quit()

    def do_interact(self, arg: str) -> None:
        """Start an interpreter with this frame's variables. Ctrl-D comes back."""
        streams = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = self.stdin  # pdb leaves it to these, which are not the terminal
        try:
            super().do_interact(arg)
        finally:
            sys.stdin, sys.stdout, sys.stderr = streams

    def do_quit(self, arg: str) -> bool:
        """End the whole job."""
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit


def set_trace(link: AgentLink, frame: FrameType, header: str | None = None) -> None:
    debugger = _Pdb(link)
    if header is not None:
        print(header, file=sys.stderr)
    debugger.set_trace(frame)


def post_mortem(link: AgentLink, traceback: TracebackType) -> None:
    """Returns when the user continues, or at once if there is no terminal. Quitting ends the job."""
    debugger = _Pdb(link)
    bdb.Bdb.reset(debugger)
    debugger.forget()
    debugger.interaction(None, traceback)
