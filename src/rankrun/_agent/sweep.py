"""Ends whatever an attempt still has running, so that no process outlives its job unannounced.

    state     begins with        at each pass                                 at the deadline
    waiting   `wait`             nothing                                      what is left is let go
    asking    `stop`, any time   SIGTERM to each process that lost its rank   killing
    killing   that deadline      SIGKILL to all                               the survivors are reported

Each state ends as soon as nothing is left.
"""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankrun._agent import tree
from rankrun._agent.children import Children
from rankrun._agent.rank_process import RankProcess
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.messages import Stop

if TYPE_CHECKING:
    from rankrun._agent.job_scripts import Cancellation

_POLL = 0.1  # a grandchild's end sends the agent no signal


class Sweep:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        spared: Callable[[], set[int]],
        ranks: list[RankProcess],
        done: Callable[[list[int]], object],
        script_log: str = "",
    ) -> None:
        self._loop, self._children, self._spared = loop, children, spared
        self._ranks, self._done = ranks, done
        self._script_log = script_log
        self._cancellation: Cancellation | None = None
        self._deadline = float("inf")
        self._signal = 0
        self._asked: set[int] = set()
        self._timer: Timer | None = None
        self._let_go: Callable[[list[tree.Process]], object] | None = None

    def wait(self, seconds: float, let_go: Callable[[list[tree.Process]], object]) -> None:
        """Signals nothing. Unless `stop` comes first, what outlasts the time is given to `let_go`."""
        self._let_go, self._deadline = let_go, self._loop.now() + seconds
        self._again(0)

    def stop(self, order: Stop) -> None:
        """Signals the ranks, once. A later order can only bring the deadline forward."""
        if self._let_go:
            self._let_go, self._deadline = None, float("inf")
        self._deadline = min(self._deadline, self._loop.now() + order.grace)
        if not self._signal:
            self._signal = order.signal
            # Peers first: one that saw a failed rank's connections close would fail as well.
            overdue = set(order.overdue or ())
            for rank in self._ranks:
                if rank.rank in overdue:
                    rank.stop(signal.SIGKILL)
                elif self._script_log and rank.alive and order.signal != signal.SIGKILL:
                    self._cancel(rank)
                else:
                    rank.stop(order.signal)
            for rank in self._ranks:
                rank.release()
        self._again(0)

    def child_ended(self) -> None:
        if not any(rank.alive for rank in self._ranks):
            self._again(0)

    def _cancel(self, script: RankProcess) -> None:
        from rankrun._agent.job_scripts import Cancellation

        logs = {script.pid: self._script_log}
        self._cancellation = Cancellation(logs, self._signal, lambda _: script.stop(self._signal))

    def _again(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.later(seconds, self._pass)

    def _pass(self) -> None:
        self._children.reap()
        if self._timer:
            self._timer.cancel()  # the reaping may have asked for another pass, and this may be the last
        overdue = self._loop.now() - self._deadline
        living = [rank for rank in self._ranks if rank.alive]
        if not living:
            for rank in self._ranks:
                rank.end_store()
        spare = self._spared()
        if overdue < 0:
            spare |= {rank.pid for rank in living}  # a rank's children are its own affair while it lives
        left = tree.descendants(spare) if self._children.any else []
        if self._let_go and left and overdue >= 0:
            self._let_go(left)
            return
        if not (left or living) or overdue > tree.KILL_TIME:
            self._done([process.pid for process in left])
            return
        if overdue >= 0:
            for rank in living:
                rank.stop(signal.SIGKILL)
            tree.kill(left, overdue)
        elif not (self._let_go or (self._cancellation and self._cancellation.press())):
            self._ask(left)
        self._again(min(_POLL, -overdue) if overdue < 0 else _POLL)

    def _ask(self, processes: list[tree.Process]) -> None:
        """Sends each one signal: a second could break into the handler that the first one started."""
        groups = {rank.pid for rank in self._ranks if rank.signalled_group}
        for process in processes:
            got_one = process.group in groups and not process.ignores >> (self._signal - 1) & 1
            if process.pid not in self._asked and not got_one and not process.is_cleaner:
                self._asked.add(process.pid)
                tree.send(process.pid, signal.SIGTERM, signal.SIGCONT)
