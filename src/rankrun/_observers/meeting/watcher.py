"""Asks the ranks about their meetings for as long as one may hang, and acts on a mistake that lasts."""

import math

from rankrun._driver.evidence import Blame
from rankrun._driver.observing import JobView
from rankrun._driver.verdict import Ending
from rankrun._model import stack_groups
from rankrun._model.frame import Frame
from rankrun._model.report import Cause
from rankrun._observers import poll
from rankrun._observers.meeting import mistakes
from rankrun._observers.meeting.messages import AskMeeting, Meeting
from rankrun._wire.loop import Timer
from rankrun._wire.messages import GetStack, Stack

_STOP_AFTER = 2.0
_NOTE_AFTER = 4.0  # other processes may be on their way
_ANSWER_TIME = 3.0
_INTERVAL = 1.0
_ANSWERS_A_SECOND = 1000


class MeetingWatcher:
    """Serves one attempt."""

    def __init__(self, job: JobView) -> None:
        self._job = job
        self._timer: Timer | None = None
        self._poll: poll.Poll | None = None
        self._has_news = False  # a meeting has begun since the last question
        self._mistake: mistakes.Mistake | None = None  # that hangs the job
        self._since = 0.0
        self._table = ""
        self._noted: set[str] = set()

    def wake(self) -> None:
        self._has_news = True
        if not (self._timer or self._poll):
            self._ask_soon()

    def revise(self, ending: Ending) -> Ending:
        """Names a mistake that was not certain, once a time-out has shown that nobody else came."""
        job, mistake = self._job, self._mistake
        if not (mistake and ending.blames) or any(
            one.kind not in ("hang", "unknown") for one in ending.causes
        ):
            return ending
        stack = next((one.traceback for one in ending.causes if mistake.ranks[0] in one.ranks), "")
        is_stall = job.options.hang_timeout and job.clock.now() < (job.options.timeout or math.inf)
        status = "deadlock" if ending.status == "timeout" and is_stall else ending.status
        return ending._replace(status=status, blames=[self._blame(stack)])

    def close(self) -> None:
        for pending in (self._timer, self._poll):
            if pending:
                pending.cancel()

    def _ask_soon(self) -> None:
        self._timer = self._job.loop.later(
            max(_INTERVAL, len(self._job.ranks) / _ANSWERS_A_SECOND), self._ask
        )

    def _ask(self) -> None:
        self._timer, self._has_news = None, False
        if not self._job.troubled:
            self._poll = poll.Poll(self._job, AskMeeting(), Meeting, _ANSWER_TIME, self._compare)

    def _compare(self, answers: dict[int, Meeting]) -> None:
        job, self._poll = self._job, None
        if job.troubled:
            return
        meetings, found = sorted(answers.values()), None
        if len(meetings) == len(job.ranks):
            found = mistakes.find(meetings, {rank: state.rank_spec for rank, state in job.ranks.items()})
        hanging = found if found and found.hangs else None
        if hanging != self._mistake:
            self._mistake, self._since = hanging, job.clock.now()
            self._table = mistakes.table(meetings) if hanging else ""
        if hanging and hanging.words not in self._noted:
            stops = hanging.is_certain and job.options.on_deadlock == "stop"
            if job.clock.now() - self._since >= (_STOP_AFTER if stops else _NOTE_AFTER):
                self._poll = poll.look(job, GetStack(force=False), self._stop if stops else self._note)
                return
        if found or self._has_news or any(one.stage in ("store", "group") for one in meetings):
            self._ask_soon()

    def _blame(self, stack: str) -> Blame:
        assert self._mistake
        ranks, message = self._mistake.ranks, f"{self._mistake.words}\n{self._table}"
        return Blame(Cause(ranks, self._job.ranks[ranks[0]].host, message, stack, "mismatch"))

    def _frames(self, seen: list[Stack]) -> list[Frame]:
        assert self._mistake
        return next((one.frames for one in seen if one.rank == self._mistake.ranks[0]), [])

    def _stop(self, seen: list[Stack]) -> None:
        if not self._job.troubled:
            self._job.conclude("deadlock", [self._blame(stack_groups.stack_text(self._frames(seen)))])

    def _note(self, seen: list[Stack]) -> None:
        assert self._mistake
        self._poll = None
        if not self._job.troubled:
            ranks, words, *_ = self._mistake
            who = " ".join(
                filter(None, [stack_groups.name_ranks(ranks), stack_groups.where(self._frames(seen))])
            )
            self._noted.add(words)
            self._job.note(f"{who} {words}\n{self._table}")
            self._ask_soon()
