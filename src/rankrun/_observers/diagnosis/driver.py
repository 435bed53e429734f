"""Begins to watch each attempt a moment after its start, so that a short job pays nothing for it.

When an attempt ends badly, it has the ranks' records compared before they are stopped.
"""

from typing import TYPE_CHECKING

from rankrun._driver.observing import AttemptBegan, AttemptEnded, JobView, Observer, Reviewer
from rankrun._driver.verdict import Ending
from rankrun._observers.diagnosis.messages import LastCounts, Patience, Record
from rankrun._wire.loop import Callback, Timer
from rankrun._wire.messages import Exited, Failed

if TYPE_CHECKING:
    from rankrun._observers.diagnosis.inquest import Inquest
    from rankrun._observers.diagnosis.stalls import StallWatcher

_WATCH_AFTER = 0.2


class Diagnosis:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._timer: Timer | None = None
        self._watcher: StallWatcher | None = None
        self._inquest: Inquest | None = None
        self._farewells: dict[int, dict[str, int]] = {}
        if job.decides:
            job.review(Reviewer(lambda ending: self._inquire().revise(ending, self._watcher), self._prepare))
            job.subscribe(
                {
                    AttemptBegan: self._began,
                    Patience: lambda patience: self._watch().excuse(patience),
                    LastCounts: lambda farewell: self._farewells.update({farewell.rank: farewell.entered}),
                    Record: lambda record: self._inquire().hear(record),
                    Failed: lambda failed: self._inquire().failed(failed.rank),
                    Exited: self._exited,
                    AttemptEnded: self._ended,
                }
            )

    def _began(self, _: AttemptBegan) -> None:
        self._timer = self._job.loop.later(_WATCH_AFTER, self._watch)

    def _exited(self, exited: Exited) -> None:
        if exited.code != 0:
            self._inquire().failed(exited.rank)
        if self._inquest:
            self._inquest.collector.hear(exited)

    def _prepare(self, ending: Ending, done: Callback) -> None:
        self._inquire().prepare(ending, self._watcher, done)

    def _inquire(self) -> "Inquest":
        from rankrun._observers.diagnosis.inquest import Inquest

        self._inquest = self._inquest or Inquest(self._job, self._farewells)
        return self._inquest

    def _watch(self) -> "StallWatcher":
        from rankrun._observers.diagnosis.stalls import StallWatcher

        self._watcher = self._watcher or StallWatcher(self._job, self._inquire().collector)
        return self._watcher

    def _ended(self, _: AttemptEnded) -> None:
        if self._timer:
            self._timer.cancel()
        for part in (self._watcher, self._inquest):
            if part:
                part.close()
        self._watcher = self._inquest = None
        self._farewells = {}


DIAGNOSIS = Observer(
    Diagnosis,
    Patience.__module__,
    agent="rankrun._observers.diagnosis.agent",
    rank="rankrun._observers.diagnosis.rank",
)
