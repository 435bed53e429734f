"""Turns a suspected deadlock into a proven one, by a second look at every rank.

Each rank's first report arrived before the second look was sent. So ranks that report the same twice,
with no thread having run in between, were all in that state at one moment.

    state      when                                            next
    idle       a report comes, or a rank ends                  pausing
    pausing    the reports would prove a deadlock              looking; otherwise idle
    looking    the ranks that the proof needs have answered    concluded, if their reports are the same;
                                                               pausing, if not or if more ranks are stuck
"""

import time
from collections.abc import Mapping

from rankrun._driver.observing import JobView
from rankrun._observers.diagnosis import explain, waits
from rankrun._observers.diagnosis.messages import Probe, Probed
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Done, Exited

_PAUSE = 0.3  # before each analysis, and so between two looks
_STRAGGLERS = 0.3  # how long a look waits for ranks that the proof does not need
_LOOK_TIME = 10.0
_MOST_WIDENINGS = 2


class Deadlocks:
    def __init__(self, job: JobView, farewells: Mapping[int, dict[str, int]]) -> None:
        self._job, self._farewells = job, farewells
        self.reports: dict[int, Probed] = {}
        self._timer: Timer | None = None
        self._pause = _PAUSE
        self._round = self._widenings = 0
        self._looking = False
        self._before: dict[int, Probed] = {}  # the reports on which the running look was begun
        self._answers: dict[int, Probed] = {}
        self._unheard: set[int] = set()
        self._needed: set[int] = set()
        self.announced: set[int] = set()  # stuck ranks, in a job that is left to run
        self.suspected_since: float | None = None  # since when only doubts have stood in the way of a proof
        self._unsubscribe = job.subscribe(dict.fromkeys((Probed, Done, Exited), self._hear))

    def _hear(self, message: Probed | Done | Exited) -> None:
        if isinstance(message, Probed):
            self.reports[message.rank] = _standing(message)
        elif isinstance(message, Done):
            # What it reported while it ran would now make it seem to have left too early.
            for reports in (self.reports, self._before, self._answers):
                reports.pop(message.rank, None)
        if self._looking:
            self._take(message)
        else:
            self._consider_soon()

    def with_doubts(self) -> dict[int, Probed]:
        """The ranks' last reports, each with whatever keeps it from counting in a proof."""
        return waits.with_doubts(self.reports, self._finished())

    def close(self) -> None:
        self._unsubscribe()
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _consider_soon(self) -> None:
        self._timer = self._timer or self._job.loop.later(self._pause, self._consider)

    def _consider(self) -> None:
        self._timer = None
        since, self.suspected_since = self.suspected_since, None
        if self._job.troubled or not any(report.waits for report in self.reports.values()):
            return
        began = time.monotonic()
        proof = self._prove(self.reports)
        if not proof and self._prove(self.reports, trusting=True):
            self.suspected_since = since or self._job.loop.now()
        self._pause = max(_PAUSE, 10 * (time.monotonic() - began))
        if not proof or proof.stuck.keys() <= self.announced:
            return
        # All ranks are asked, so that the report leaves out none that has only just come to a halt.
        self._round += 1
        self._looking = True
        self._before, self._answers = dict(self.reports), {}
        self._unheard = {rank for rank, state in self._job.ranks.items() if state.ended is None}
        self._needed = {rank for rank in proof.witnesses if not self._job.ranks[rank].finished}
        self._job.send(Probe(self._round))
        self._timer = self._job.loop.later(_LOOK_TIME, self._decide)

    def _take(self, message: Probed | Done | Exited) -> None:
        if isinstance(message, Probed) and message.round == self._round:
            self._answers[message.rank] = message
        elif not isinstance(message, Exited):
            return
        last_needed = self._needed == {message.rank}
        self._needed.discard(message.rank)
        self._unheard.discard(message.rank)
        if last_needed or not self._unheard:
            self._cancel_timer()
            self._timer = self._job.loop.later(_STRAGGLERS if self._unheard else 0, self._decide)

    def _decide(self) -> None:
        before, self._looking, self._timer = self._before, False, None
        steady = {rank: one for rank, one in self._answers.items() if _standing(one) == before.get(rank)}
        proof, suspicion = self._prove(steady), self._prove(self.reports)
        wider = proof and suspicion and len(suspicion.stuck) > len(proof.stuck)
        if not proof or (wider and self._widenings < _MOST_WIDENINGS):
            self._widenings += bool(proof)
            return self._consider_soon()
        job = self._job
        if job.troubled:
            return
        if job.options.on_deadlock == "stop":
            blames = explain.blames_of_proof(proof, steady, lambda rank: job.ranks[rank].host)
            return job.conclude("failed" if proof.leavers else "deadlock", blames)
        self.announced |= proof.stuck.keys()
        job.note(explain.deadlock_note(proof, steady))

    def _finished(self) -> set[int]:
        return {rank for rank, state in self._job.ranks.items() if state.finished}

    def _prove(self, reports: dict[int, Probed], *, trusting: bool = False) -> waits.Proof | None:
        """Tries for a proof. Of a rank that has exited only its farewell counts: it cannot be asked again."""
        states, finished = self._job.ranks, self._finished()
        unasked = {rank for rank in finished if states[rank].ended is not None or rank not in reports}
        last_words = {rank: Probed(rank, entered=self._farewells.get(rank, {})) for rank in unasked}
        reports = waits.with_doubts({**reports, **last_words}, finished)
        if trusting:
            reports = {rank: one._replace(doubt="") for rank, one in reports.items()}
        return waits.prove(reports, finished)


def _standing(report: Probed) -> Probed:
    """The report without what differs from one look to the next while the rank stands still."""
    return report._replace(round=0, frames=None)
