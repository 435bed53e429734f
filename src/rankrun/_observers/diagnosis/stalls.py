"""Watches an attempt for ranks that have stopped moving, and decides when to look, to speak and to stop it.

    what the agents report                      after             it then
    every rank waits for its peers              a moment          compares their records
    some rank does, or no rank moves at all     EARLY_NOTE_AFTER  compares them, and gives a note if that is
                                                                  long for this job; else by NOTE_AFTER
    the same                                    --hang-timeout    ends the job

A comparison ends the job if ranks that all wait have a mismatch, or wait for one that has finished.
"""

from collections.abc import Callable

from rankrun._base.text import duration
from rankrun._driver.evidence import Blame
from rankrun._driver.observing import JobView
from rankrun._model.stack_groups import lingers, name_ranks
from rankrun._observers import poll
from rankrun._observers.diagnosis import explain
from rankrun._observers.diagnosis.collector import Collector
from rankrun._observers.diagnosis.compare import Comparison
from rankrun._observers.diagnosis.deadlocks import Deadlocks
from rankrun._observers.diagnosis.messages import SOME_COLLECTIVE, Patience, Stalled, Watch
from rankrun._observers.diagnosis.standoff import Standoff
from rankrun._wire.messages import Done, Exited, GetStack, Stack, Started

NOTE_AFTER = 60.0
EARLY_NOTE_AFTER = 8.5  # a stall is noticed up to a second late, so the note comes at about 10 s
_UNUSUAL = 3  # a stall is worth a note when it has lasted so many times the longest pause so far
_TICK = 0.25
_NODE_TICK = 0.4
_CROWD = 16  # an agent with more ranks looks half as often, to stay under 1% of a core
_SHORTEST_INTERVAL = 2.4
_REPORTS_A_SECOND = 1000  # from all ranks together, however often they wait
_RECORD_TIME = 3.0
_MEETING = "init_process_group"


class StallWatcher:
    def __init__(self, job: JobView, collector: Collector) -> None:
        self._job, self._now, self._collector = job, job.loop.now, collector
        self._deadlocks = Deadlocks(job, collector.farewells)
        self._unstarted = {rank for rank, state in job.ranks.items() if state.pid is None}
        self._limit = job.options.hang_timeout
        self._stalled: dict[int, tuple[float, str]] = {}  # since when, and in which call
        self._patience: dict[int, float] = {}  # until when
        self._clock = job.clock
        self._excused = self._now()  # no stall counts from before this
        self._time_paused = self._excused - self._clock.now()
        self._last_finish = 0.0
        self._changed_at = self._compared_at = 0.0  # when a rank last began to wait, and the last comparison
        self._due: tuple[float, float] | None = None  # the start of a stall, and when to look at it again
        self._longest_pause = 0.0  # of the waits that have ended
        self._noted: set[object] = set()
        self._poll: poll.Poll | None = None
        self._is_looking = False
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

    def calls(self) -> dict[int, str]:
        """The ranks that are known to wait for their peers, each with the name of its call."""
        reports = self._deadlocks.reports
        calls = {rank: report.waits[0].operation for rank, report in reports.items() if report.waits}
        # One that came late has not stalled yet, and has no group in which a probe could find it waiting.
        calls |= {rank: _MEETING for rank, state in self._job.ranks.items() if state.joining}
        calls |= {rank: call for rank, (_, call) in self._stalled.items() if call}
        return {rank: call for rank, call in calls.items() if self._job.ranks[rank].ended is None}

    def lasted(self) -> float:
        """For how long the job has been stalled, or 0."""
        now = self._now()
        return now - self._stall_began(now)

    def standoff(self, seen: list[Stack]) -> Standoff:
        return Standoff(self.calls(), seen, self._comparison(), self._deadlocks.with_doubts())

    def _started(self, started: Started) -> None:
        if started.rank in self._unstarted:
            self._unstarted.remove(started.rank)
            self._arm()

    def _finished(self, _: Done | Exited) -> None:
        self._last_finish = self._changed_at = self._now()

    def _hear(self, stalled: Stalled) -> None:
        now = self._now()
        if stalled.seconds:
            self._stalled[stalled.rank] = now - stalled.seconds, stalled.call
            self._changed_at = now if stalled.call else self._changed_at
            return
        since, call = self._stalled.pop(stalled.rank, (now, _MEETING))
        if call != _MEETING:
            self._longest_pause = max(self._longest_pause, now - max(since, self._excused))

    def _arm(self) -> None:
        if not self._unstarted:
            interval = max(_SHORTEST_INTERVAL, len(self._job.ranks) / _REPORTS_A_SECOND)
            crowded = any(state.rank_spec.local_size > _CROWD for state in self._job.ranks.values())
            stall_time = min(EARLY_NOTE_AFTER, NOTE_AFTER, self._limit or NOTE_AFTER)
            slower = 1 + crowded
            self._job.send(Watch(stall_time, _NODE_TICK * slower, interval, stall_time / 5 * slower))

    def _tick(self) -> None:
        job, now = self._job, self._now()
        self._timer = job.loop.later(_TICK, self._tick)
        before, self._time_paused = self._time_paused, now - self._clock.now()
        if job.clock.paused or self._time_paused > before + 0.1:  # by a debugger, or by Ctrl-Z
            self._excused = now
        quiet = self._stalled or self._deadlocks.suspected_since
        if not quiet or job.troubled or self._is_looking or job.clock.paused:
            return
        if self._limit and now - self._stall_began(now) >= self._limit:
            self._compare(self._fail_if_stalled)
        elif len(job.ranks) == 1:
            return
        elif self._is_note_due(now):
            self._compare(lambda: self._look(GetStack(force=False), self._note))
        elif self._is_comparison_due(now):
            self._compare(lambda: None)

    def _stall_began(self, now: float) -> float:
        """When a rank began to wait for others, or else when the last one stopped moving."""
        running = [rank for rank, state in self._job.ranks.items() if not state.finished]
        stalls = [self._stalled[rank] for rank in running if rank in self._stalled]
        starts = [since for since, call in stalls if call]
        if stalls and len(stalls) == len(running):
            starts.append(max(self._last_finish, *(since for since, _ in stalls)))
        return min(max(min(starts, default=now), self._excused, *self._patience.values()), now)

    def _note_began(self, now: float) -> float:
        """As for a stall, but a deadlock that is all but proven counts too."""
        suspected = max(self._deadlocks.suspected_since or now, self._excused, *self._patience.values())
        began = self._stall_began(now)
        return began if began < now else min(suspected, now)

    def _is_note_due(self, now: float) -> bool:
        since = self._note_began(now)
        if self._due and self._due[0] == since:
            return now >= self._due[1]
        return now - since >= min(EARLY_NOTE_AFTER, NOTE_AFTER)

    def _is_comparison_due(self, now: float) -> bool:
        """Records cost each rank a moment, so a rank that is merely slow does not set one off at once."""
        if self._changed_at <= self._compared_at:
            return False
        running = [rank for rank, state in self._job.ranks.items() if not state.finished]
        waits = [self._stalled[rank][0] for rank in running if self._stalled.get(rank, (0, ""))[1]]
        return bool(waits) and (len(waits) == len(running) or now - max(waits) >= EARLY_NOTE_AFTER)

    def _fail_if_stalled(self) -> None:
        if self._limit and self.lasted() >= self._limit:
            self._look(GetStack(force=True), self._fail)

    def _look(self, question: GetStack, done: Callable[[list[Stack]], object]) -> None:
        def looked(seen: list[Stack]) -> None:
            self._is_looking = False
            if not self._job.troubled:
                done(seen)

        self._is_looking = True
        self._poll = poll.look(self._job, question, looked)

    def _compare(self, then: Callable[[], object]) -> None:
        """Goes on with `then`, unless the records show that the job cannot."""
        stalled_before = dict(self._stalled)

        def answered() -> None:
            self._is_looking = False
            self._drop_refuted()
            steady = {
                rank for rank, its in stalled_before.items() if its[1] and self._stalled.get(rank) == its
            }
            if not self._job.troubled and not self._judge(steady & self._collector.fresh):
                then()

        self._is_looking, self._compared_at = True, self._now()
        self._collector.ask(force=False)
        self._collector.wait(_RECORD_TIME, answered)

    def _drop_refuted(self) -> None:
        """A backend's counters may show a wait that its entries do not."""
        comparison = self._comparison()
        idle = {
            rank for rank, record in comparison.records.items() if record.groups
        } - comparison.waits().keys()
        for rank in idle:
            if self._stalled.get(rank, (0, ""))[1] == SOME_COLLECTIVE:
                del self._stalled[rank]

    def _comparison(self) -> Comparison:
        ranks, collector = self._job.ranks, self._collector
        # What a rank said while it ran is out of date, but its farewell is not.
        records = {
            rank: record
            for rank, record in collector.records.items()
            if (not record.round if ranks[rank].finished else rank in collector.fresh)
        }
        return Comparison(records, len(ranks))

    def _judge(self, waiting: set[int]) -> bool:
        """Ends a job that can never go on. Returns whether it did."""
        job, comparison = self._job, self._comparison()
        finished = {rank for rank, state in job.ranks.items() if state.finished}
        mismatch = comparison.mismatch()
        # With all members there and at a halt, none can be about to end it, or to change the majority.
        if mismatch and not (mismatch.may_give_up or set(mismatch.absent) - finished):
            ranks = {rank for side in mismatch.sides for rank in side.ranks}
            if ranks <= waiting | finished:
                blames = explain.blames_of_mismatch(mismatch, comparison.records, self._host_of, hangs=True)
                return self._stop("deadlock", blames, explain.mismatch_lines(mismatch, comparison.records))
        deserted = {rank: its for rank, its in comparison.deserted(finished).items() if rank in waiting}
        if deserted:
            blames = explain.blames_of_leavers(deserted, comparison, self._host_of)
            cause = blames[0].cause
            said = f"{name_ranks(cause.ranks).capitalize()} finished too early."
            return self._stop("failed", blames, [said, *cause.traceback.splitlines()])
        return False

    def _stop(self, status: str, blames: list[Blame], lines: list[str]) -> bool:
        if self._job.options.on_deadlock == "stop":
            self._job.conclude(status, blames)
            return True
        if not self._deadlocks.announced:
            self._job.note("\n".join(["the job is deadlocked.", *lines, explain.LEFT_RUNNING]))
        self._deadlocks.announced |= self.calls().keys()
        return False

    def _note(self, seen: list[Stack]) -> None:
        now, standoff = self._now(), self.standoff(seen)
        since = self._note_began(now)
        only_lingers = not self.calls() and all(map(lingers, seen))  # that gets a note of its own
        if since == now or only_lingers or self._deadlocks.announced:
            self._due = since, float("inf")
            return
        wait = self._worth_a_note_after(standoff)
        self._due = since, since + wait if now - since < wait else float("inf")
        if now - since >= wait:
            self._noted.add(standoff.signature)
            self._job.note(standoff.note(duration(now - since)))

    def _worth_a_note_after(self, standoff: Standoff) -> float:
        pause = _UNUSUAL * self._longest_pause
        if (
            standoff.signature in self._noted
        ):  # a pause that recurs gets no second note, but a hang there does
            return max(pause, NOTE_AFTER)
        if standoff.mismatch or standoff.is_closed or self._deadlocks.suspected_since:
            return min(EARLY_NOTE_AFTER, NOTE_AFTER)
        # The rank that started last has not waited for the others in its first collective.
        gaps = [one.longest_gap for one in self._comparison().records.values() if one.longest_gap is not None]
        return min(max(EARLY_NOTE_AFTER, pause, _UNUSUAL * min(gaps, default=NOTE_AFTER)), NOTE_AFTER)

    def _fail(self, seen: list[Stack]) -> None:
        if self._limit and (blames := self.standoff(seen).blames(duration(self._limit), self._host_of)):
            self._job.conclude("timeout", blames)

    def _host_of(self, rank: int) -> str:
        return self._job.ranks[rank].host
