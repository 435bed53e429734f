"""Gives a rank's debugger the terminal of whoever started the job, through messages to the driver."""

import sys
from queue import SimpleQueue
from typing import Any

from rankrun._observers.debugger.messages import Debugger
from rankrun._rank.link import AgentLink


class RemoteTerminal:
    """Stands in for pdb's standard input and output."""

    encoding = "utf-8"

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._answers: SimpleQueue[Any] = SimpleQueue()

    def tell(self, event: str, text: str = "") -> None:
        self._link.send(Debugger(self._link.rank, event, text))

    def ask(self, event: str, text: str = "") -> Debugger:
        """Tells the driver, and waits for its answer."""
        self._link.handlers[Debugger] = lambda answer, _: self._answers.put(answer)
        self.tell(event, text)
        answer: Debugger = self._answers.get()
        return answer

    def take(self, place: str) -> bool:
        """Waits for this rank's turn at the terminal. Returns False if it gets none."""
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
