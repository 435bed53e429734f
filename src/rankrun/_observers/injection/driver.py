"""Gives the first attempt's ranks their faults, and lets each of those fire once.

A rank that comes to a fault waits for the others that stop at the same step. Otherwise the second of two
that are to be killed there could be stopped first, and a preemption could meet ranks in different steps.

a step or collective is   until                                        then
ahead                     a rank comes to it                           awaited
awaited                   the others have come, or _MEETING_TIME ends  its faults fire, and those ranks go on

A rank that comes later still has its own fault.
"""

import signal
from collections.abc import Sequence
from functools import partial

from rankrun._driver.observing import AttemptBegan, AttemptEnded, JobView, Reviewer, Stopping
from rankrun._model import faults
from rankrun._model.faults import PREEMPT, Milestone
from rankrun._observers.injection.endings import FaultRecord
from rankrun._observers.injection.messages import AtFault, Passing, Proceed
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Started

_MEETING_TIME = 5.0  # the others may need this rank's next collective to get there, or never step at all


class Injection:
    def __init__(self, job: JobView) -> None:
        self._job = job
        job.subscribe({AttemptBegan: self._began})
        if not job.decides:
            return
        self._record = record = FaultRecord(job, faults.faults_of(job.options.inject))
        self._waiting: dict[Milestone, dict[int, AtFault]] = {}
        self._missing: dict[Milestone, set[int]] = {}  # the ranks that have yet to come
        self._timers: dict[Milestone, Timer] = {}
        self._held: list[Proceed] = []  # until the ranks have got the signal that ends the job
        self._is_stopping = False
        job.review(Reviewer(record.revise, settle=record.settle))
        job.subscribe(
            {
                Passing: record.note_progress,
                AtFault: self._arrived,
                Stopping: self._stopping,
                AttemptEnded: self._ended,
            }
        )
        self._check_ranks_once = job.subscribe({Started: self._check_ranks})

    def _began(self, began: AttemptBegan) -> None:
        self._job.set_variable(faults.VARIABLE, "" if began.number else " ".join(self._job.options.inject))

    def _check_ranks(self, _: Started) -> None:
        """Where nodes join or count their own GPUs, the number of ranks is known only now."""
        self._check_ranks_once()
        if blames := self._record.without_a_rank():
            self._job.forbid_restarts()
            self._job.conclude("error", blames)

    def _arrived(self, arrival: AtFault) -> None:
        here = arrival.unit, arrival.number
        self._record.note_progress(arrival)
        if here not in self._missing:
            due = [fault for fault in self._record.faults if fault.milestone == here]
            is_for_all = any(fault.kind == PREEMPT for fault in due)
            self._missing[here] = set(self._job.ranks) if is_for_all else {fault.rank for fault in due}
        self._missing[here].discard(arrival.rank)
        self._waiting.setdefault(here, {})[arrival.rank] = arrival
        if not self._missing[here] or self._job.troubled:
            self._fire(here)
        elif here not in self._timers:
            self._timers[here] = self._job.loop.later(_MEETING_TIME, partial(self._fire, here))

    def _fire(self, here: Milestone) -> None:
        job, record = self._job, self._record
        if timer := self._timers.pop(here, None):
            timer.cancel()
        fired = {rank: record.fire(arrival) for rank, arrival in self._waiting.pop(here).items()}
        answers = [Proceed(rank, *here, fault is not None) for rank, fault in fired.items()]
        if any(fault and fault.kind == PREEMPT for fault in fired.values()):
            job.signal(signal.SIGUSR1 if job.options.submitted else signal.SIGTERM)
            if job.troubled and not self._is_stopping:
                return self._held.extend(answers)
        self._send(answers)

    def _stopping(self, _: Stopping) -> None:
        self._is_stopping = True
        if held := self._held:
            self._held = []
            self._job.loop.later(0, partial(self._send, held))  # the signal is sent after this event

    def _send(self, answers: Sequence[Proceed]) -> None:
        for answer in answers:
            self._job.send(answer)

    def _ended(self, _: AttemptEnded) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
