"""Watches one rank for the driver, which hears only of ranks that have stopped moving.

It keeps two states apart: what the rank waits for, for a proof, and whether it has stalled, for a note.

    state       when                                                  next        the driver gets
    running     its main thread has not run for a tick                probing
    probing     it answers with a wait or a doubt, or else            blocked     that Probed, if it is news
                                                                      settled
    blocked     the interval has passed                               probing
    any         its main thread has run                               running     an empty Probed, if blocked

    moving      no pulse has advanced, nor any work been done,        stalled     Stalled
                for the stall time
    stalled     one of those happens                                  moving      Stalled, with 0 seconds
"""

import math

from rankrun._agent.rank_process import RankProcess
from rankrun._observers.diagnosis import activity
from rankrun._observers.diagnosis.messages import Probe, Probed, Pulse, Stalled, Watch
from rankrun._wire.loop import Timer

_MOST_TICKS = 5  # between pulses
_WORKING = 0.1  # of a core; an idle gloo group takes a twentieth of that


class ProgressMonitor:
    """Reads one file of /proc at each tick, and asks the rank itself only every few ticks."""

    def __init__(self, rank: RankProcess, order: Watch) -> None:
        self._rank, self._loop, self._order, self._send = rank, rank.loop, order, rank.report
        self._runs = b""
        self._told = Probed(rank.rank)
        self._next_probe = 0.0
        self._settled = False  # it has been probed, and cannot block unless its main thread runs
        self._probing = self._pulsing = False
        self._pulse_ticks = min(max(round(order.stall_time / 10 / order.tick), 1), _MOST_TICKS)
        self._ticks = 0
        self._ran = True  # since the last pulse
        self._call = ""
        self._moved_at = self._loop.now()
        self._stalled = False
        self._work: tuple[float, int, dict[int, float]] | None = None
        self._timer: Timer | None = None
        self._tick()

    def hear(self, answer: Probed | Pulse) -> None:
        if isinstance(answer, Pulse):
            self._pulsing, self._call = False, answer.call
            self._ran = self._ran or answer.advanced  # only the next one can tell where it stands
            return self._judge(answer.advanced)
        self._probing = False
        self._settled = not (answer.waits or answer.doubt or self._rank.ending)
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
        before, self._runs = self._runs, activity.runs(rank.pid)
        if not before or before != self._runs:
            self._ran, self._settled = True, False
            if self._told.waits:
                self._tell(Probed(rank.rank))
        elif rank.is_python and not (self._settled or self._probing) and now >= self._next_probe:
            self._probing, self._next_probe = True, now + self._order.interval
            rank.tell(Probe(0))
        self._ticks += 1
        if self._ticks % self._pulse_ticks == 1 % self._pulse_ticks:
            self._pulse()

    def _pulse(self) -> None:
        rank = self._rank
        if rank.is_python and self._ran and not self._pulsing:
            self._pulsing, self._ran = True, False
            rank.tell(Pulse())
            return
        if self._pulsing:
            self._call = ""  # it holds the GIL or is stopped
        self._judge(advanced=False)

    def _judge(self, advanced: bool) -> None:
        """Finds a stall. A rank in a collective has one whatever else it does; any other only if idle."""
        now = self._loop.now()
        if advanced or self._call:
            self._work = None
        if advanced or (not self._call and self._is_working(now)):
            self._moved_at = now
            if self._stalled:
                self._stalled = False
                self._send(Stalled(self._rank.rank, 0))
        elif not self._stalled and now - self._moved_at >= self._order.stall_time:
            self._stalled = True
            self._send(Stalled(self._rank.rank, now - self._moved_at, self._call))

    def _is_working(self, now: float) -> bool:
        rank = self._rank
        demand = activity.demand(rank.pid)
        if not demand and not rank.is_python:
            return True  # nothing can be known of it
        if rank.is_python:
            demand.pop(rank.pid, None)  # the pulse speaks for the main thread, which may spin as it waits
        before, self._work = self._work, (now, rank.printed, demand)
        if before is None:
            return False
        then, printed, earlier = before
        used = sum(demand.values()) - sum(earlier.values())
        return printed != rank.printed or earlier.keys() != demand.keys() or used > _WORKING * (now - then)
