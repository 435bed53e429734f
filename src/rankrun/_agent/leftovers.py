"""Looks after the processes that a successful job left running, for as long as they run.

Only their subreaper can find all of them later, and only the holder of their pipes can keep their output.
So the agent gives up serving jobs and stays for them; a driver that has more work starts another.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from rankrun._agent import tree
from rankrun._agent.children import Children
from rankrun._agent.rank_process import RankProcess
from rankrun._agent.sweep import Sweep
from rankrun._base import proc
from rankrun._base.files import write_all
from rankrun._records import registry
from rankrun._records.state import state_folder
from rankrun._wire.loop import Loop
from rankrun._wire.messages import KeepLeftovers, Left, Stop

_NAMED = 4
_GRACE = 10.0  # well within the time for which `rankrun stop` waits


class Leftovers:
    """Keeps their output and obeys `rankrun stop`. `done` is called when the last has ended."""

    def __init__(
        self,
        loop: Loop,
        children: Children,
        terms: KeepLeftovers,
        ranks: list[RankProcess],
        processes: list[tree.Process],
        done: Callable[[], object],
    ) -> None:
        self._children, self._ranks, self._done = children, ranks, done
        self._sweep = Sweep(loop, children, set, [], lambda _: self._end())
        self._id = f"{terms.run_id}-{os.getpid()}"
        self._early: list[int] | None = []  # the signals that came before there was a place for the output
        self._shared = bool(terms.mark and os.path.exists(terms.mark))
        self._folder = os.path.dirname(terms.mark) if terms.mark and self._shared else None
        if terms.mark and not self._shared and any(rank.has_writers for rank in ranks):
            with contextlib.suppress(OSError):
                self._folder = os.path.join(state_folder("leftovers"), self._id)
        for rank in ranks:
            for pipe in rank.pipes:
                pipe.flow(False)
        names = _names(processes)
        self.news = Left(names, self._folder, os.getpid(), b"".join(proc.stat_fields("self")[22:23]).decode())
        with contextlib.suppress(OSError):  # they matter more than a way to find them
            registry.register(self._id, "leftovers", names, pid=os.getpid(), log_folder=self._folder)

    def take_over(self, logs: Sequence[str | None] = ()) -> None:
        """Starts to keep their output. Without the ranks' own logs, it goes to new files."""
        if self._early is None:
            return
        early, self._early = self._early, None
        for rank, log in zip_longest(self._ranks, logs if self._shared else ()):
            rank.divert(partial(_keep, self._open(rank.rank, log) if rank.has_writers else None))
        for number in dict.fromkeys(early):
            self.on_signal(number)

    def on_signal(self, number: int) -> None:
        if self._early is not None:
            self._early.append(number)
        elif number == signal.SIGCHLD and not self._children.any:
            self._end()
        elif number in (signal.SIGTERM, signal.SIGQUIT):
            self._sweep.stop(Stop(signal.SIGTERM, _GRACE if number == signal.SIGTERM else 0))

    def _open(self, rank: int, log: str | None) -> int | None:
        with contextlib.suppress(OSError):
            if log:
                return os.open(log, os.O_WRONLY | os.O_APPEND)
            if self._folder:
                os.makedirs(self._folder, exist_ok=True)
                name = f"rank-{rank}.{self._id}.log" if self._shared else f"rank-{rank}.log"
                return os.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        return None

    def _end(self) -> None:
        for rank in self._ranks:
            rank.close()
        registry.remove(self._id)
        self._done()


def _keep(fd: int | None, data: bytes) -> None:
    """Writes to the log if it can. They must be read even if it fails, or they would block."""
    if fd is not None:
        with contextlib.suppress(OSError):
            write_all(fd, data)


def _names(processes: list[tree.Process]) -> str:
    """Lists the processes without their arguments, which may hold a secret."""
    names = [f"{process.name} (pid {process.pid})" for process in processes[:_NAMED]]
    more = len(processes) - _NAMED
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")
