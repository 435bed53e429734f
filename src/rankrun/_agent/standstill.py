"""Notices that a node's templates have stopped importing, and only wait.

A library may wait at import for the job's other ranks, or for something that never comes. In a template the
first would last for ever, and nobody could see the second: --hang-timeout and stacks know only ranks.
"""

from collections.abc import Callable, Iterable

from rankrun._agent import tree
from rankrun._base import proc
from rankrun._wire.loop import Loop

SECONDS = 10
_INTERVAL = 2  # looks are counted, so that the time for which a scheduler suspends the job is not
_WORKING = 20  # hundredths of a second on a core between two looks; a loop that polls takes far less


class StandstillWatch:
    """Calls `stuck` once these processes and their descendants have stood still for SECONDS."""

    def __init__(self, loop: Loop, pids: Callable[[], Iterable[int]], stuck: Callable[[], object]) -> None:
        self._loop, self._pids, self._stuck = loop, pids, stuck
        self._faults: dict[int, int] = {}
        self._ticks = self._still = 0
        self._timer = loop.later(_INTERVAL, self._look)

    def cancel(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        self._still = 0 if self._has_moved() else self._still + _INTERVAL
        if self._still >= SECONDS:
            self._stuck()
        else:
            self._timer = self._loop.later(_INTERVAL, self._look)

    def _has_moved(self) -> bool:
        """An import from a slow file system hardly uses a core, but it does touch new pages."""
        family = (pid for root in self._pids() if root for pid in tree.family(root))
        stats = {pid: fields for pid in family if (fields := proc.stat_fields(pid))}
        before = self._faults, self._ticks
        self._faults = {pid: int(fields[10]) + int(fields[12]) for pid, fields in stats.items()}
        self._ticks = sum(int(fields[14]) + int(fields[15]) for fields in stats.values())
        is_held = any(fields[3] in b"DTt" for fields in stats.values())  # by a disk, or by a signal
        return is_held or not stats or self._faults != before[0] or self._ticks - before[1] > _WORKING
