"""Watches one rank for the driver, which hears only of ranks that have stopped moving.

It keeps two states apart: what the rank waits for, for a proof, and whether it has stalled, for a note.

    state       when                                                  next        the driver gets
    running     its main thread has not run for a tick                probing
    probing     it answers with a wait or a doubt, or else            blocked     that Probed, if it is news
                                                                      settled
    blocked     the interval has passed                               probing
    any         its main thread has run                               running     an empty Probed, if blocked

    moving      no pulse has advanced for a moment, and it waits      stalled     Stalled
                for its peers; or for the stall time, with no work
    stalled     one of those happens                                  moving      Stalled, with 0 seconds
"""

import math
from collections.abc import Mapping

from rankrun._agent.rank_process import RankProcess
from rankrun._observers.diagnosis import activity
from rankrun._observers.diagnosis.messages import Probe, Probed, Pulse, Stalled, Watch
from rankrun._wire.loop import Timer

WAIT_TIME = 1.5  # after which a rank that waits for its peers has stalled
_PULSE_TIME = 0.8  # at most, between two pulses
_WORKING = 0.1  # of a core; an idle gloo group takes a twentieth of that


class ProgressMonitor:
    """Reads one file of /proc at each tick, and asks the rank itself only every few ticks."""

    def __init__(self, rank: RankProcess, order: Watch, marks: Mapping[int, int]) -> None:
        """`marks` has that of each process that has said Armed."""
        self._marks, self._unanswered = marks, 0
        self._rank, self._loop, self._order, self._send = rank, rank.loop, order, rank.report
        self._pid, self._runs = rank.program_pid, b""
        self._told = Probed(rank.rank)
        self._next_probe = 0.0
        self._settled = False  # it has been probed, and cannot block unless its main thread runs
        self._runs_when_asked = b""
        self._probing = self._pulsing = False
        self._pulse_ticks = max(round(min(order.stall_time / 10, _PULSE_TIME) / order.tick), 1)
        self._ticks = 0
        self._ran = True  # since the last pulse
        self._call = ""
        self._moved_at = self._loop.now()
        self._stalled: str | None = None  # the call that the driver knows of
        self._work: tuple[float, int, dict[int, float]] | None = None
        self._timer: Timer | None = None
        self._tick()

    def hear(self, answer: Probed | Pulse) -> None:
        if isinstance(answer, Pulse):
            self._pulsing, self._call = False, answer.call
            self._ran = self._ran or answer.advanced  # only the next one can tell where it stands
            return self._judge(answer.advanced)
        self._probing = False
        is_stale = self._runs != self._runs_when_asked  # on a busy machine, it may have blocked since
        self._settled = not (answer.waits or answer.doubt or self._rank.ending or is_stale)
        if answer.round or answer != self._told:
            self._tell(answer)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tell(self, answer: Probed) -> None:
        self._told = answer._replace(round=0, frames=None)
        if answer.frames:
            from rankrun._agent.stack_sampler import with_source

            answer = answer._replace(frames=with_source(answer.frames))
        self._send(answer)

    def _tick(self) -> None:
        rank, tick, now = self._rank, self._order.tick, self._loop.now()
        if not rank.alive:
            return
        # On a common beat, so that the agent wakes once for all its ranks.
        self._timer = self._loop.later((math.floor(now / tick + 0.5) + 1) * tick - now, self._tick)
        if self._pid != rank.program_pid:  # behind a wrapper, one Python may end unheard and another follow
            self._pid, self._probing, self._pulsing, self._call = rank.program_pid, False, False, ""
        before, self._runs = self._runs, activity.runs(rank.program_pid)
        if not before or before != self._runs:
            self._ran, self._settled = True, False
            if self._told.waits:
                self._tell(Probed(rank.rank))
        elif rank.is_python and not (self._settled or self._probing) and now >= self._next_probe:
            self._probing, self._next_probe = True, now + self._order.interval
            self._runs_when_asked = self._runs
            rank.tell(Probe(0))
        self._ticks += 1
        if self._ticks % self._pulse_ticks == 1 % self._pulse_ticks:
            self._pulse()

    def _pulse(self) -> None:
        rank = self._rank
        # Collectives can end without the main thread, so one that waits is asked though that has not run.
        if rank.is_python and (self._ran or self._call) and not self._pulsing:
            self._pulsing, self._ran, self._unanswered = True, False, 0
            rank.tell(Pulse())
            return
        if self._pulsing:
            self._call = ""  # it holds the GIL or is stopped
            self._unanswered += 1
            if self._unanswered > 1 and self._pid in self._marks:
                from rankrun._observers.diagnosis.shims.terminate import let_abort

                let_abort(self._pid, self._marks[self._pid])
        self._judge(advanced=False)

    def _judge(self, advanced: bool) -> None:
        """Finds a stall. A rank in a collective has one whatever else it does; any other only if idle."""
        now = self._loop.now()
        if advanced or self._call:
            self._work = None
        elif self._work and now - self._work[0] < self._order.work_time - 0.1:
            return
        if advanced or (not self._call and self._is_working(now)):
            self._moved_at = now
            if self._stalled is not None:
                self._stalled = None
                self._send(Stalled(self._rank.rank, 0))
        elif self._stalled != self._call and now - self._moved_at >= min(
            self._order.stall_time, WAIT_TIME if self._call else math.inf
        ):
            self._stalled = self._call
            self._send(Stalled(self._rank.rank, now - self._moved_at, self._call))

    def _is_working(self, now: float) -> bool:
        rank = self._rank
        demand = activity.demand(rank.pid)
        if not demand and not rank.is_python:
            return True  # nothing can be known of it
        if rank.is_python:
            # The pulse speaks for the main thread, which may spin as it waits.
            demand.pop(rank.program_pid, None)
        before, self._work = self._work, (now, rank.printed, demand)
        if before is None:
            return False
        then, printed, earlier = before
        used = sum(demand.values()) - sum(earlier.values())
        return printed != rank.printed or earlier.keys() != demand.keys() or used > _WORKING * (now - then)
