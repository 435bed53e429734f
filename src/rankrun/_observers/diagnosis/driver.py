"""Begins to watch each attempt a moment after its start, so that a short job pays nothing for it."""

from typing import TYPE_CHECKING

from rankrun._driver.observing import AttemptBegan, AttemptEnded, JobView, Observer
from rankrun._observers.diagnosis.messages import Patience
from rankrun._wire.loop import Timer

if TYPE_CHECKING:
    from rankrun._observers.diagnosis.stalls import StallWatcher

_WATCH_AFTER = 0.2


class Diagnosis:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._timer: Timer | None = None
        self._watcher: StallWatcher | None = None
        if job.decides:
            job.subscribe(
                {
                    AttemptBegan: self._began,
                    Patience: lambda patience: self._watch().excuse(patience),
                    AttemptEnded: self._ended,
                }
            )

    def _began(self, _: AttemptBegan) -> None:
        self._timer = self._job.loop.later(_WATCH_AFTER, self._watch)

    def _watch(self) -> "StallWatcher":
        from rankrun._observers.diagnosis.stalls import StallWatcher

        self._watcher = self._watcher or StallWatcher(self._job)
        return self._watcher

    def _ended(self, _: AttemptEnded) -> None:
        if self._timer:
            self._timer.cancel()
        if self._watcher:
            self._watcher.close()
        self._watcher = None


DIAGNOSIS = Observer(
    Diagnosis,
    Patience.__module__,
    agent="rankrun._observers.diagnosis.agent",
    rank="rankrun._observers.diagnosis.rank",
)
