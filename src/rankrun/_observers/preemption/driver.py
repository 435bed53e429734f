"""Takes a warning signal, and names the call at which rankrun.preempted() turns true on every rank.

state      until                                    then
unpolled   a rank first calls preempted()           polled; until then signals mean what they always do
polled     SIGUSR1 or SIGTERM, anywhere in the job  counting, and the grace begins
counting   every running rank has told its count    decided, on the call after the highest
decided    the attempt ends, or the grace does      the job is interrupted, and is not restarted
"""

import signal

from rankrun._driver.observing import AttemptEnded, JobView, Observer, Stopping
from rankrun._observers.preemption import messages as p
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Done, Exited


class Preemption:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._polled = False
        self._warned_early = False  # by the signal that `rankrun submit` asked for, while unpolled
        self._signal = 0
        self._uncounted: set[int] = set()
        self._calls = 0
        self._grace: Timer | None = None
        job.on_signal(self._take)
        job.subscribe({p.Polling: self._polling})
        job.subscribe({Stopping: self._halt, AttemptEnded: self._reset})
        if job.decides:
            job.subscribe(
                {
                    p.Warned: lambda warned: self._begin(warned.signal),
                    p.Heeded: lambda _: job.count_as_interrupted(self._signal),
                    **dict.fromkeys((p.Counted, Done, Exited), self._count),
                }
            )

    def _take(self, number: int) -> bool:
        job = self._job
        if self._polled and number in p.WARNINGS and not job.troubled:
            job.report(p.Warned(min(job.ranks), number))
            return True
        self._warned_early |= number == signal.SIGUSR1 and job.options.submitted and job.decides
        return False

    def _polling(self, _: p.Polling) -> None:
        self._polled = True
        if self._warned_early:
            self._begin(signal.SIGUSR1)

    def _begin(self, number: int) -> None:
        job = self._job
        # A scheduler sends it to every process, and may send both signals.
        if self._signal or not self._polled or number not in p.WARNINGS or job.troubled:
            return
        self._signal = number
        self._uncounted = {rank for rank, state in job.ranks.items() if not (state.finished or state.exited)}
        self._grace = job.loop.later(job.options.grace_after_signal, lambda: job.interrupt(number, 0))
        job.forbid_restarts()
        job.send(p.Count())

    def _count(self, message: p.Counted | Done | Exited) -> None:
        if message.rank in self._uncounted:
            self._calls = max(self._calls, message.calls if isinstance(message, p.Counted) else 0)
            self._uncounted.remove(message.rank)
            if not self._uncounted:
                self._job.send(p.Decision(self._calls + 1))

    def _halt(self, stopping: Stopping) -> None:
        """Tells the ranks that rankrun's own SIGTERM follows, which they would take for one more warning."""
        if self._polled and stopping.signal == signal.SIGTERM:
            for rank, state in self._job.ranks.items():
                if not (state.failure or state.finished):
                    self._job.send(p.Halt(rank))

    def _reset(self, _: object) -> None:
        self._polled = False
        if self._grace:
            self._grace.cancel()


PREEMPTION = Observer(Preemption, p.__name__, rank="rankrun._observers.preemption.rank")
