"""Begins to watch once a rank meets otherwise than its variables say, so that a plain job pays nothing."""

from typing import TYPE_CHECKING

from rankrun._driver.observing import AttemptEnded, JobView, Observer, Reviewer
from rankrun._driver.verdict import Ending
from rankrun._observers.meeting.messages import Meeting
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Ready

if TYPE_CHECKING:
    from rankrun._observers.meeting.watcher import MeetingWatcher

_WATCH_AFTER = 0.2


class Meetings:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._unusual: dict[int, Meeting] = {}
        self._ports: list[int] = []  # that the agents have reserved
        self._timer: Timer | None = None
        self._watcher: MeetingWatcher | None = None
        if job.decides:
            job.subscribe({Meeting: self._hear, Ready: self._ready, AttemptEnded: self._ended})
            job.review(Reviewer(self._revise))

    def _ready(self, ready: Ready) -> None:
        self._ports += ready.ports

    def _hear(self, meeting: Meeting) -> None:
        if not meeting.is_answer:
            self._unusual[meeting.rank] = meeting
            self._timer = self._timer or self._job.loop.later(_WATCH_AFTER, self._watch)

    def _watch(self) -> None:
        from rankrun._observers.meeting.watcher import MeetingWatcher

        self._timer, self._watcher = None, self._watcher or MeetingWatcher(self._job)
        self._watcher.wake()

    def _revise(self, ending: Ending) -> Ending:
        if ending.status == "failed" and ending.causes[0].kind == "exception":
            from rankrun._observers.meeting.failures import explained

            return explained(ending, self._job.ranks, self._unusual, self._ports)
        return self._watcher.revise(ending) if self._watcher else ending

    def _ended(self, _: AttemptEnded) -> None:
        if self._timer:
            self._timer.cancel()
        if self._watcher:
            self._watcher.close()
        self._unusual, self._ports, self._timer, self._watcher = {}, [], None, None


MEETINGS = Observer(
    Meetings, Meeting.__module__, rank="rankrun._observers.meeting.rank", needs_variables=True
)
