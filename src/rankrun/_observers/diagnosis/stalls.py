"""Watches an attempt for deadlocks, and for stalls that cannot be proven to be one."""

from rankrun._base.text import duration
from rankrun._driver.observing import JobView
from rankrun._observers import poll
from rankrun._observers.diagnosis import explain
from rankrun._observers.diagnosis.deadlocks import Deadlocks
from rankrun._observers.diagnosis.messages import Patience, Stalled, Watch
from rankrun._wire.messages import Done, Exited, GetStack, Stack, Started

NOTE_AFTER = 60.0
SUSPICION_NOTE_AFTER = 10.0  # where only a doubt stands in the way of a proof
_TICK = 0.5
_NODE_TICK = 0.4
_CROWD = 16  # an agent with more ranks looks half as often, to stay under 1% of a core
_SHORTEST_INTERVAL = 2.4
_REPORTS_A_SECOND = 1000  # from all ranks together, however often they wait


class StallWatcher:
    def __init__(self, job: JobView) -> None:
        self._job, self._now = job, job.loop.now
        self._deadlocks = Deadlocks(job)
        self._unstarted = {rank for rank, state in job.ranks.items() if state.pid is None}
        self._limit = job.options.hang_timeout
        self._stalled: dict[int, tuple[float, str]] = {}  # since when, and in which call
        self._patience: dict[int, float] = {}  # until when
        self._clock = job.clock
        self._excused = self._now()  # no stall counts from before this
        self._time_paused = self._excused - self._clock.now()
        self._last_finish = 0.0
        self._looked_at = 0.0  # the start of the last stall that was looked at
        self._noted: set[object] = set()
        self._poll: poll.Poll | None = None
        self._timer = job.loop.later(_TICK, self._tick)
        self._unsubscribe = job.subscribe(
            {Started: self._started, Done: self._finished, Exited: self._finished, Stalled: self._hear}
        )
        self._arm()

    def excuse(self, patience: Patience) -> None:
        now = self._now()
        self._excused = max(self._excused, min(self._patience.pop(patience.rank, 0), now))
        if patience.seconds:
            self._patience[patience.rank] = now + patience.seconds

    def close(self) -> None:
        self._timer.cancel()
        self._unsubscribe()
        self._deadlocks.close()
        if self._poll:
            self._poll.cancel()

    def _started(self, started: Started) -> None:
        if started.rank in self._unstarted:
            self._unstarted.remove(started.rank)
            self._arm()

    def _finished(self, _: Done | Exited) -> None:
        self._last_finish = self._now()

    def _hear(self, stalled: Stalled) -> None:
        if stalled.seconds:
            self._stalled[stalled.rank] = self._now() - stalled.seconds, stalled.call
        else:
            self._stalled.pop(stalled.rank, None)

    def _arm(self) -> None:
        if not self._unstarted:
            interval = max(_SHORTEST_INTERVAL, len(self._job.ranks) / _REPORTS_A_SECOND)
            crowded = any(state.rank_spec.local_size > _CROWD for state in self._job.ranks.values())
            stall_time = min(NOTE_AFTER, self._limit or NOTE_AFTER)
            self._job.send(Watch(stall_time, _NODE_TICK * (1 + crowded), interval))

    def _tick(self) -> None:
        job, now = self._job, self._now()
        self._timer = job.loop.later(_TICK, self._tick)
        before, self._time_paused = self._time_paused, now - self._clock.now()
        if job.clock.paused or self._time_paused > before + 0.1:  # by a debugger, or by Ctrl-Z
            self._excused = now
        quiet = self._stalled or self._deadlocks.suspected_since
        if not quiet or job.troubled or (self._poll and not self._poll.over):
            return
        if self._limit and now - self._stall_began(now) >= self._limit:
            self._poll = poll.look(job, GetStack(force=True), self._fail)
        elif (since := self._noteworthy(now)) and since != self._looked_at and len(job.ranks) > 1:
            self._looked_at = since
            self._poll = poll.look(job, GetStack(force=False), self._note)

    def _stall_began(self, now: float) -> float:
        """When a rank began to wait for others, or else when the last one stopped moving."""
        running = [rank for rank, state in self._job.ranks.items() if not state.finished]
        stalls = [self._stalled[rank] for rank in running if rank in self._stalled]
        starts = [since for since, call in stalls if call]
        if stalls and len(stalls) == len(running):
            starts.append(max(self._last_finish, *(since for since, _ in stalls)))
        return max(min(starts, default=now), self._excused, *self._patience.values())

    def _noteworthy(self, now: float) -> float | None:
        """The start of a stall that has lasted long enough for a note."""
        if now - (since := self._stall_began(now)) >= NOTE_AFTER:
            return since
        since = max(self._deadlocks.suspected_since or now, self._excused, *self._patience.values())
        return since if now - since >= SUSPICION_NOTE_AFTER else None

    def _stall(self, seen: list[Stack]) -> explain.Stall:
        reports = self._deadlocks.with_doubts()
        calls = {rank: report.waits[0].operation for rank, report in reports.items() if report.waits}
        # One that came late has not stalled yet, and has no group in which a probe could find it waiting.
        calls |= {rank: "init_process_group" for rank, state in self._job.ranks.items() if state.joining}
        calls |= {rank: call for rank, (_, call) in self._stalled.items() if call}
        calls = {one.rank: calls[one.rank] for one in seen if one.state == "answered" and one.rank in calls}
        return explain.Stall(calls, seen, reports)

    def _note(self, seen: list[Stack]) -> None:
        now, stall = self._now(), self._stall(seen)
        since = self._noteworthy(now)
        known = stall.signature in self._noted or self._deadlocks.announced
        if since and not known and not self._job.troubled:
            self._noted.add(stall.signature)
            self._job.note(stall.note(duration(now - since)))

    def _fail(self, seen: list[Stack]) -> None:
        job = self._job
        if not job.troubled and self._limit:
            blames = self._stall(seen).blames(duration(self._limit), lambda rank: job.ranks[rank].host)
            if blames:
                job.conclude("timeout", blames)
