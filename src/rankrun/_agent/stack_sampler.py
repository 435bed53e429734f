"""Gets one rank's stack, by the gentlest means that works. Every look ends in one Stack message.

step      is taken if                                       and gives the state
asking    it is a Python rank, and is not stopped           answered
spying    it gave no answer, or native frames are wanted    stopped, busy, silent or foreign
dumping   py-spy found nothing, and the look is forced      the same, with faulthandler's frames
reading   frames are still missing, or a child's are wanted the same, with those in the processes' memory
"""

import linecache
from collections.abc import Callable

from rankrun._agent import companions, spy, tree
from rankrun._agent.rank_process import RankProcess
from rankrun._base import kernel, proc
from rankrun._model import stacks
from rankrun._model.frame import Frame
from rankrun._wire.loop import Timer
from rankrun._wire.messages import GetStack, Stack
from rankrun._wire.peer import THREAD_NAME

_ANSWER_TIME = 0.5
_MOST_WAITS = 5
_DUMP_TIME = 0.3
_GENTLE_TIME, _FORCED_TIME, _NATIVE_TIME = 1.0, 4.0, 60.0  # for py-spy, which reads every library's symbols
_GIL_REQUESTS = 20  # a thread that wants the GIL wakes every 5 ms


class StackSampler:
    def __init__(self, rank: RankProcess) -> None:
        self._rank, self._loop = rank, rank.loop
        rank.from_driver[GetStack], rank.from_rank[Stack] = self.look, self.answered
        rank.on_exit.append(self.hurry)
        rank.on_close.append(self.close)
        self._looking = self._force = self._native = False
        self._dumping = ""  # the state that called for it
        self._asked: Timer | None = None
        self._busy: Timer | spy.Spy | None = None

    def look(self, question: GetStack) -> None:
        rank, force, native = self._rank, question.force, question.native
        if not rank.alive:
            return
        self._force, self._native = self._force or force, self._native or native
        if self._looking:
            return
        self._looking = True
        if tree.is_stopped(rank.program_pid):
            self._from_outside("stopped")
        elif rank.is_python:
            rank.tell(GetStack(force))
            self._wait(_MOST_WAITS, None)
        else:
            self._from_outside("foreign")

    def answered(self, seen: Stack) -> None:
        if not self._asked:
            return
        self._asked.cancel()
        self._asked = None
        if self._native:
            self._spy(True, lambda found: self._read(seen._replace(frames=seen.frames + _native_part(found))))
        else:
            self._read(seen)

    def hurry(self) -> None:
        """Takes a dump that is under way as it is."""
        if self._dumping:
            self.close()
            state, self._dumping = self._dumping, ""
            self._end(Stack(self._rank.rank, state, self._rank.end_dump()))

    def close(self) -> None:
        for pending in (self._asked, self._busy):
            if pending:
                pending.cancel()

    def _wait(self, waits: int, switches: int | None) -> None:
        """Waits half the answer time: the first half allows an answer, the second shows why none came."""
        self._asked = self._loop.later(_ANSWER_TIME / 2, lambda: self._unanswered(waits, switches))

    def _unanswered(self, waits: int, before: int | None) -> None:
        self._asked = None
        pid = self._rank.program_pid
        switches = _link_switches(pid)
        if tree.is_stopped(pid):
            self._from_outside("stopped")
        elif before is not None and (switches - before >= _GIL_REQUESTS or not kernel.LINUX):
            self._from_outside("busy")
        elif waits and self._rank.alive:
            self._wait(waits - 1, switches if before is None else before)  # it may only lack a core
        else:
            self._from_outside("silent")

    def _from_outside(self, state: str) -> None:
        def spied(frames: list[Frame]) -> None:
            rank = self._rank
            if not frames and self._force and rank.alive and rank.is_python and not rank.is_command:
                self._dump(state)
            else:
                self._read(Stack(self._rank.rank, state, frames))

        # Native frames need a pause, whose end could resume a stopped rank.
        self._spy((self._force or self._native) and state != "stopped", spied)

    def _spy(self, native: bool, done: Callable[[list[Frame]], object]) -> None:
        limit = _NATIVE_TIME if self._native else _FORCED_TIME if self._force else _GENTLE_TIME
        rank = self._rank
        self._busy = spy.start(self._loop, rank.program_pid, native, limit, done) if rank.alive else None
        if not self._busy:
            done([])

    def _read(self, seen: Stack) -> None:
        search = companions.CompanionSearch(seen, self._rank.program_pid)
        pids = search.pids if self._rank.alive else []
        limit = _FORCED_TIME / 2 if self._force else _GENTLE_TIME * 2
        self._busy = spy.read_memory(self._loop, pids, limit, lambda found: self._end(search.result(found)))
        if not self._busy:
            self._end(search.result({}))

    def _dump(self, state: str) -> None:
        self._rank.begin_dump()
        self._dumping = state
        self._busy = self._loop.later(_DUMP_TIME, self.hurry)

    def _end(self, seen: Stack) -> None:
        self._looking = self._force = self._native = False
        self._busy = None
        others = [one._replace(frames=with_source(one.frames)) for one in seen.companions or ()]
        self._rank.report(seen._replace(frames=with_source(seen.frames), companions=others or None))


def with_source(frames: list[Frame]) -> list[Frame]:
    for file in {frame.file for frame in frames}:
        linecache.checkcache(file)  # an agent may outlive many edits
    return [one if one.source or not one.line else stacks.frame(*one[:3]) for one in frames]


def _native_part(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame.line]


def _link_switches(pid: int) -> int:
    """Counts the answering thread's sleeps, or all other threads' if it never got to name itself."""
    statuses = [proc.read(f"{pid}/task/{thread}/status") for thread in proc.threads(pid) if thread != pid]
    named = [status for status in statuses if THREAD_NAME in status.partition(b"\n")[0]]
    counts = (
        status.partition(b"\nvoluntary_ctxt_switches:")[2].partition(b"\n")[0] for status in named or statuses
    )
    return sum(int(count or 0) for count in counts)
