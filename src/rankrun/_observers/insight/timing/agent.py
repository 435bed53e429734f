"""Passes on a rank's profiles with what the kernel has counted, and looks at its DataLoader's workers."""

import os
from collections import Counter
from typing import TYPE_CHECKING

from rankrun._agent import tree
from rankrun._agent.rank_process import RankProcess
from rankrun._base import proc
from rankrun._model.frame import Frame
from rankrun._observers.insight.timing.messages import AskLoaderLine, AskProfile, LoaderLine, Profile

if TYPE_CHECKING:
    from rankrun._agent.spy import Spy

_LOOKS, _MOST_LOOKS = 5, 15  # that have found a worker at work, and in all
_LOOK_TIME = 2.0
_MOST_WORKERS = 16


def attach(rank: RankProcess) -> None:
    gauge = _Gauge(rank)
    rank.from_driver[AskProfile], rank.from_rank[Profile] = gauge.ask, gauge.pass_on
    rank.from_driver[AskLoaderLine] = lambda _: _WorkerWatch(rank)


class _Gauge:
    def __init__(self, rank: RankProcess) -> None:
        self._rank = rank
        self._asked = 0  # the pid that has yet to answer
        # A pid, when it was read, and its seconds on a core and kept from one.
        self._last = 0, 0.0, 0.0, 0.0

    def ask(self, question: AskProfile) -> None:
        rank = self._rank
        if not rank.alive:
            return
        if not rank.is_python or rank.ending or self._asked == rank.program_pid:
            return rank.report(self._counted(Profile(rank.rank, [])))
        self._asked = rank.program_pid
        rank.tell(question)

    def pass_on(self, profile: Profile) -> None:
        self._asked = 0
        self._rank.report(self._counted(profile))

    def _counted(self, profile: Profile) -> Profile:
        pid, now = self._rank.program_pid, self._rank.loop.now()
        fields, pages = proc.stat_fields(pid), proc.read(f"{pid}/statm").split()
        if not (fields and pages and int(pages[1])):
            return profile
        used = (int(fields[14]) + int(fields[15])) / os.sysconf("SC_CLK_TCK")
        queued = int((proc.read(f"{pid}/schedstat").split() or [b"0"] * 2)[1]) / 1e9
        (former, then, used_then, queued_then), self._last = self._last, (pid, now, used, queued)
        profile = profile._replace(memory=(int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE"))
        if former != pid or now <= then:
            return profile
        seconds = now - then
        return profile._replace(cpu=(used - used_then) / seconds, queued=(queued - queued_then) / seconds)


class _WorkerWatch:
    """Reads the workers' stacks a few times, from outside, so that they need no thread or handler."""

    def __init__(self, rank: RankProcess) -> None:
        self._rank, self._looks = rank, 0
        self._lines: Counter[str] = Counter()
        self._reader: Spy | None = None
        rank.on_close.append(self._close)
        self._hear({})

    def _close(self) -> None:
        if self._reader:
            self._reader.cancel()

    def _hear(self, stacks: dict[int, list[Frame]]) -> None:
        from rankrun._agent import companions, spy
        from rankrun._observers.insight.timing.places import spelled

        rank = self._rank
        for frame in filter(None, map(companions.loading_at, stacks.values())):
            folder = os.path.realpath(f"/proc/{rank.program_pid}/cwd")
            self._lines[f"{spelled(frame.file, folder)}:{frame.line}"] += 1
        self._looks += 1
        goes_on = rank.alive and self._lines.total() < _LOOKS and self._looks <= _MOST_LOOKS
        pids = [one.pid for one in tree.descendants(root=rank.program_pid)][:_MOST_WORKERS] if goes_on else []
        self._reader = spy.read_memory(rank.loop, pids, _LOOK_TIME, self._hear)
        if not self._reader:
            rank.report(LoaderLine(rank.rank, max(self._lines, key=self._lines.__getitem__, default="")))
