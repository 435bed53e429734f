"""Ends whatever an attempt still has running: politely until the deadline, then by force."""

import signal
import time
from collections.abc import Callable

from rankrun._agent import tree
from rankrun._agent.children import Children
from rankrun._agent.rank_process import RankProcess
from rankrun._agent.warm import Keeper
from rankrun._wire.loop import Loop, Timer
from rankrun._wire.messages import Stop

_POLL = 0.1  # a grandchild's end sends the agent no signal


class Sweep:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        keeper: Keeper,
        ranks: list[RankProcess],
        done: Callable[[list[int]], object],
    ) -> None:
        self._loop, self._children, self._keeper = loop, children, keeper
        self._ranks, self._done = ranks, done
        self._deadline = float("inf")
        self._signal = 0
        self._asked: set[int] = set()
        self._timer: Timer | None = None

    def stop(self, order: Stop) -> None:
        """A later order can only bring the deadline forward."""
        self._deadline = min(self._deadline, time.monotonic() + order.grace)
        if not self._signal:
            self._signal = order.signal
            # Peers first: one that saw a failed rank's connections close would fail as well.
            for rank in self._ranks:
                rank.stop(order.signal)
            for rank in self._ranks:
                rank.release()
        self._again(0)

    def child_ended(self) -> None:
        if not any(rank.alive for rank in self._ranks):
            self._again(0)

    def _again(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.later(seconds, self._pass)

    def _pass(self) -> None:
        self._children.reap()
        overdue = time.monotonic() - self._deadline
        living = [rank for rank in self._ranks if rank.alive]
        spare = self._keeper.pids
        if overdue < 0:
            spare |= {rank.pid for rank in living}  # a rank's children are its own affair while it lives
        left = tree.descendants(spare) if self._children.any else []
        if not (left or living) or overdue > tree.KILL_PATIENCE:
            self._done([process.pid for process in left])
            return
        if overdue < 0:
            self._ask(left)
        else:
            for rank in living:
                rank.stop(signal.SIGKILL)
            for process in left:
                tree.send(process.pid, signal.SIGKILL)
        self._again(min(_POLL, -overdue) if overdue < 0 else _POLL)

    def _ask(self, processes: list[tree.Process]) -> None:
        """One signal for each: a second could break into the handler that the first one started."""
        groups = {rank.pid for rank in self._ranks if rank.signalled_group}
        for pid, group, ignores in processes:
            got_one = group in groups and not ignores >> (self._signal - 1) & 1
            if pid not in self._asked and not got_one:
                self._asked.add(pid)
                tree.send(pid, signal.SIGTERM, signal.SIGCONT)
