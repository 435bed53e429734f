"""Turns a suspected deadlock into a proven one, by a second look at every rank.

Each rank's first report arrived before the second look was sent. So ranks that report the same twice,
with no thread having run in between, were all in that state at one moment.
"""

import time
from typing import TYPE_CHECKING

from rankrun._observers.diagnosis import explain, waits
from rankrun._observers.diagnosis.messages import Probe, Probed
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Done, Exited, Message

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

_PAUSE = 0.3  # before each analysis, and so between two looks
_STRAGGLERS = 0.3  # how long a look waits for ranks that the proof does not need
_LOOK_TIME = 10.0
_MOST_WIDENINGS = 2


class Deadlocks:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self.reports: dict[int, Probed] = {}
        self._farewells: dict[int, Probed] = {}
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

    def hear(self, message: Message) -> None:
        if isinstance(message, Probed):
            self.reports[message.rank] = message._replace(round=0, frames=None)
            if message.entered and not message.mark:
                self._farewells[message.rank] = message
        elif isinstance(message, Done):
            # What it reported while it ran would now make it seem to have left too early.
            for reports in (self.reports, self._before, self._answers):
                reports.pop(message.rank, None)
        elif not isinstance(message, Exited):
            return
        if self._looking:
            self._take(message)
        else:
            self._consider_soon()

    def with_doubts(self) -> dict[int, Probed]:
        """The ranks' last reports, each with whatever keeps it from counting in a proof."""
        return waits.with_doubts(self.reports, self._finished())

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _consider_soon(self) -> None:
        self._timer = self._timer or self._attempt.loop.later(self._pause, self._consider)

    def _consider(self) -> None:
        self._timer = None
        since, self.suspected_since = self.suspected_since, None
        if self._attempt.ending or not any(report.waits for report in self.reports.values()):
            return
        began = time.monotonic()
        proof = self._prove(self.reports)
        if not proof and self._prove(self.reports, trusting=True):
            self.suspected_since = since or self._attempt.loop.now()
        self._pause = max(_PAUSE, 10 * (time.monotonic() - began))
        if not proof or proof.stuck.keys() <= self.announced:
            return
        # All ranks are asked, so that the report leaves out none that has only just come to a halt.
        self._round += 1
        self._looking = True
        self._before, self._answers = dict(self.reports), {}
        self._unheard = {rank for rank, state in enumerate(self._attempt.ranks) if state.ended is None}
        self._needed = {rank for rank in proof.witnesses if not self._attempt.ranks[rank].finished}
        self._attempt.send(Probe(self._round))
        self._timer = self._attempt.loop.later(_LOOK_TIME, self._decide)

    def _take(self, message: Probed | Done | Exited) -> None:
        if isinstance(message, Probed) and message.round == self._round:
            self._answers[message.rank] = message
        elif not isinstance(message, Exited):
            return
        last_needed = self._needed == {message.rank}
        self._needed.discard(message.rank)
        self._unheard.discard(message.rank)
        if last_needed or not self._unheard:
            self.close()
            self._timer = self._attempt.loop.later(_STRAGGLERS if self._unheard else 0, self._decide)

    def _decide(self) -> None:
        before, self._looking, self._timer = self._before, False, None
        steady = {rank: one for rank, one in self._answers.items() if one[2:-1] == before.get(rank, ())[2:-1]}
        proof, suspicion = self._prove(steady), self._prove(self.reports)
        wider = proof and suspicion and len(suspicion.stuck) > len(proof.stuck)
        if not proof or (wider and self._widenings < _MOST_WIDENINGS):
            self._widenings += bool(proof)
            return self._consider_soon()
        attempt = self._attempt
        if attempt.ending:
            return
        causes = explain.causes_of_proof(proof, steady, lambda rank: attempt.ranks[rank].host)
        if attempt.options.on_deadlock == "stop":
            return attempt.conclude("failed" if proof.leavers else "deadlock", causes)
        self.announced |= proof.stuck.keys()
        attempt.note(explain.deadlock_note(causes))

    def _finished(self) -> set[int]:
        return {rank for rank, state in enumerate(self._attempt.ranks) if state.finished}

    def _prove(self, reports: dict[int, Probed], *, trusting: bool = False) -> waits.Proof | None:
        """Of a rank that has exited only its farewell counts, since it cannot be asked again."""
        states, finished = self._attempt.ranks, self._finished()
        unasked = {rank for rank in finished if states[rank].ended is not None or rank not in reports}
        last_words = {rank: self._farewells.get(rank, Probed(rank, entered={})) for rank in unasked}
        reports = waits.with_doubts({**reports, **last_words}, finished)
        if trusting:
            reports = {rank: one._replace(doubt="") for rank, one in reports.items()}
        return waits.prove(reports, finished)
