"""Watches an attempt for deadlocks, and for stalls that cannot be proven to be one."""

from typing import TYPE_CHECKING

from rankrun._driver import poll
from rankrun._driver.wording import duration
from rankrun._observers.diagnosis import explain
from rankrun._observers.diagnosis.deadlocks import Deadlocks
from rankrun._observers.diagnosis.messages import Patience, Stalled, Watch
from rankrun._wire.messages import Done, Exited, GetStack, Message, Stack, Started

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

NOTE_AFTER = 60.0
SUSPICION_NOTE_AFTER = 10.0  # where only a doubt stands in the way of a proof
_TICK = 0.5
_NODE_TICK = 0.4
_CROWD = 16  # an agent with more ranks looks half as often, to stay under 1% of a core
_SHORTEST_INTERVAL = 2.4
_REPORTS_A_SECOND = 1000  # from all ranks together, however often they wait


class Watcher:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt, self._now = attempt, attempt.loop.now
        self._deadlocks = Deadlocks(attempt)
        self._unstarted = {rank for rank, state in enumerate(attempt.ranks) if state.pid is None}
        self._limit = attempt.options.hang_timeout
        self._stalled: dict[int, tuple[float, str]] = {}  # since when, and in which call
        self._patience: dict[int, float] = {}  # until when
        self._clock = attempt.clock
        self._excused = self._now()  # no stall counts from before this
        self._time_paused = self._excused - self._clock.now()
        self._last_finish = 0.0
        self._looked_at = 0.0  # the start of the last stall that was looked at
        self._noted: set[object] = set()
        self._poll: poll.Poll | None = None
        self._timer = attempt.loop.later(_TICK, self._tick)
        self._arm()

    def hear(self, message: Message, payload: bytes) -> None:
        self._deadlocks.hear(message)
        if self._poll:
            self._poll.hear(message)
        now = self._now()
        if isinstance(message, Started) and message.rank in self._unstarted:
            self._unstarted.remove(message.rank)
            self._arm()
        elif isinstance(message, Done | Exited):
            self._last_finish = now
        elif isinstance(message, Stalled) and message.seconds:
            self._stalled[message.rank] = now - message.seconds, message.call
        elif isinstance(message, Stalled):
            self._stalled.pop(message.rank, None)
        elif isinstance(message, Patience):
            self._excused = max(self._excused, min(self._patience.get(message.rank, 0), now))
            self._patience[message.rank] = now + message.seconds
            if not message.seconds:
                del self._patience[message.rank]

    def close(self) -> None:
        self._timer.cancel()
        self._deadlocks.close()
        if self._poll:
            self._poll.cancel()

    def _arm(self) -> None:
        if not self._unstarted:
            interval = max(_SHORTEST_INTERVAL, len(self._attempt.ranks) / _REPORTS_A_SECOND)
            crowded = any(len(node.ranks) > _CROWD for node in self._attempt.plan.nodes)
            stall_time = min(NOTE_AFTER, self._limit or NOTE_AFTER)
            self._attempt.send(Watch(stall_time, _NODE_TICK * (1 + crowded), interval))

    def _tick(self) -> None:
        attempt, now = self._attempt, self._now()
        self._timer = attempt.loop.later(_TICK, self._tick)
        before, self._time_paused = self._time_paused, now - self._clock.now()
        if attempt.paused or self._time_paused > before + 0.1:  # by a debugger, or by Ctrl-Z
            self._excused = now
        quiet = self._stalled or self._deadlocks.suspected_since
        if not quiet or attempt.ending or (self._poll and not self._poll.over):
            return
        if self._limit and now - self._stall_began(now) >= self._limit:
            self._poll = poll.look(attempt, GetStack(force=True), self._fail)
        elif (since := self._noteworthy(now)) and since != self._looked_at and len(attempt.ranks) > 1:
            self._looked_at = since
            self._poll = poll.look(attempt, GetStack(force=False), self._note)

    def _stall_began(self, now: float) -> float:
        """When a rank began to wait for others, or else when the last one stopped moving."""
        running = [rank for rank, state in enumerate(self._attempt.ranks) if not state.finished]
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
        calls |= {rank: call for rank, (_, call) in self._stalled.items() if call}
        calls = {one.rank: calls[one.rank] for one in seen if one.state == "answered" and one.rank in calls}
        return explain.Stall(calls, seen, reports)

    def _note(self, seen: list[Stack]) -> None:
        now, stall = self._now(), self._stall(seen)
        since = self._noteworthy(now)
        known = stall.signature in self._noted or self._deadlocks.announced
        if since and not known and not self._attempt.ending:
            self._noted.add(stall.signature)
            self._attempt.note(stall.note(duration(now - since)))

    def _fail(self, seen: list[Stack]) -> None:
        attempt = self._attempt
        if not attempt.ending and self._limit:
            causes = self._stall(seen).causes(duration(self._limit), lambda rank: attempt.ranks[rank].host)
            if causes:
                attempt.conclude("timeout", causes)
