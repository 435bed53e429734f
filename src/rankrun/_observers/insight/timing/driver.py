"""Begins to ask for profiles a moment after the job's start, so that a short job pays nothing for them."""

from typing import TYPE_CHECKING

from rankrun._driver.observing import AttemptBegan, AttemptEnded, JobView, Observer
from rankrun._observers.insight.timing.messages import Profile, pause_for
from rankrun._wire.loop import Timer

if TYPE_CHECKING:
    from rankrun._observers.insight.timing.course import Course
    from rankrun._observers.insight.timing.rounds import Rounds

_MOST_ATTEMPTS = 100


class Timing:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._timer: Timer | None = None
        self._rounds: Rounds | None = None
        self._course: Course | None = None
        self._attempts: list[list[float]] = []  # when each began and ended
        if job.decides:
            job.subscribe({AttemptBegan: self._began, AttemptEnded: self._ended})

    def _began(self, _: AttemptBegan) -> None:
        self._attempts.append([self._job.clock.now()] * 2)
        del self._attempts[:-_MOST_ATTEMPTS]
        self._timer = self._job.loop.later(pause_for(len(self._job.ranks)), self._ask)

    def _ask(self) -> None:
        from rankrun._observers.insight.timing.course import Course
        from rankrun._observers.insight.timing.rounds import Rounds

        self._course = self._course or Course(self._job, self._attempts)
        self._rounds = Rounds(self._job, self._course)

    def _ended(self, _: AttemptEnded) -> None:
        self._attempts[-1][1] = self._job.clock.now()
        if self._timer:
            self._timer.cancel()
        if self._rounds:
            self._rounds.close()
        self._rounds = None


TIMING = Observer(
    Timing,
    Profile.__module__,
    agent="rankrun._observers.insight.timing.agent",
    rank="rankrun._observers.insight.timing.rank",
    is_insight=True,
)
