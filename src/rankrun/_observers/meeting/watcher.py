"""Asks the ranks about their meetings for as long as one may hang, and acts on a mistake that lasts."""

from rankrun._driver.evidence import Blame
from rankrun._driver.observing import JobView
from rankrun._model import stack_groups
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

    def _blame(self, seen: list[Stack]) -> Blame:
        assert self._mistake
        ranks, words, *_ = self._mistake
        stack = stack_groups.stack_text(next((one.frames for one in seen if one.rank == ranks[0]), []))
        return Blame(
            Cause(ranks, self._job.ranks[ranks[0]].host, f"{words}\n{self._table}", stack, "mismatch")
        )

    def _stop(self, seen: list[Stack]) -> None:
        if not self._job.troubled:
            self._job.conclude("deadlock", [self._blame(seen)])

    def _note(self, seen: list[Stack]) -> None:
        assert self._mistake
        self._poll = None
        if not self._job.troubled:
            cause = self._blame(seen).cause
            self._noted.add(self._mistake.words)
            self._job.note(
                f"{stack_groups.name_ranks(cause.ranks)} {cause.message}\n{cause.traceback}".rstrip()
            )
            self._ask_soon()
