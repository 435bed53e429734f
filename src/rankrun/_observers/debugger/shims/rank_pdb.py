"""Adapts pdb to a rank, which shares one terminal with the other ranks.

pdb has no hook for the start and the end of a stop. So this overrides its undocumented `interaction` and
`do_interact`, swaps the standard streams during the latter, and starts a post-mortem as pdb itself does.
"""

import bdb
import os
import pdb
import sys
from itertools import takewhile
from threading import RLock
from types import FrameType, TracebackType
from typing import Any

from rankrun._model.stacks import is_ours
from rankrun._observers.debugger.prompt import RemoteTerminal
from rankrun._rank.exit import flush_streams
from rankrun._rank.link import AgentLink

APPLIES_TO = "CPython 3.10 to 3.15"

_one_thread = RLock()  # the driver gives turns to ranks, so a rank's own threads take turns here


class _RankPdb(pdb.Pdb):
    """Has the terminal only while it is stopped, so that a step may wait for a rank that needs a turn."""

    def __init__(self, link: AgentLink) -> None:
        self._terminal = RemoteTerminal(link)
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
        """Leaves out the frames that started the program."""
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


def set_trace(
    link: AgentLink, frame: FrameType, header: str | None = None, commands: list[str] | None = None
) -> None:
    debugger = _RankPdb(link)
    debugger.rcLines += commands or ()  # as pdb does from 3.14 on
    if header is not None:
        print(header, file=sys.stderr)
    debugger.set_trace(frame)


def post_mortem(link: AgentLink, traceback: TracebackType) -> None:
    """Debugs a traceback until the user continues, if there is a terminal. Quitting ends the job."""
    debugger = _RankPdb(link)
    bdb.Bdb.reset(debugger)
    debugger.forget()
    debugger.interaction(None, traceback)
