"""Asks every running rank one question, and does not wait for ever."""

from collections.abc import Callable
from typing import Any

from rankrun._driver.observing import AttemptEnded, JobView
from rankrun._wire.messages import Exited, GetStack, Message, Stack

_LOOK_TIME, _FORCED_TIME, _NATIVE_TIME = 3.0, 8.0, 65.0


class Poll:
    """`done` is called once, with the answers by rank, at the latest when the attempt ends.

    The seconds count from the last answer, since those of thousands of ranks take long to read.
    """

    def __init__(
        self,
        job: JobView,
        question: Message,
        answer: type,
        seconds: float,
        done: Callable[[dict[int, Any]], object],
        kept: Callable[[Any], object] = lambda answer: answer,  # the part of each that `done` needs
    ) -> None:
        self.missing = {rank for rank, state in job.ranks.items() if state.pid and state.ended is None}
        self.over = False
        self._done, self._kept = done, kept
        self._answers: dict[int, Any] = {}
        self._loop, self._seconds, self._heard_at = job.loop, seconds, job.loop.now()
        self._timer = job.loop.later(seconds if self.missing else 0, self._expire)
        self._unsubscribe = job.subscribe(
            {answer: self._hear, Exited: self._hear, AttemptEnded: lambda _: self._end()}
        )
        job.send(question)

    def cancel(self) -> None:
        self.over = True
        self._timer.cancel()
        self._unsubscribe()

    def _hear(self, message: Any) -> None:
        if message.rank not in self.missing:
            return
        self.missing.remove(message.rank)
        self._heard_at = self._loop.now()
        if not isinstance(message, Exited):
            self._answers[message.rank] = self._kept(message)
        if not self.missing:
            self._end()

    def _expire(self) -> None:
        left = self._heard_at + self._seconds - self._loop.now()
        if self.missing and left > 0:
            self._timer = self._loop.later(left, self._expire)
        else:
            self._end()

    def _end(self) -> None:
        self.cancel()
        self._done(self._answers)


def look(job: JobView, question: GetStack, done: Callable[[list[Stack]], object]) -> Poll:
    """Finds where every rank is whose program still runs. One that does not answer in time is silent."""
    # As of now, since a forced look can wake a rank, which may then even finish.
    finished = {rank for rank, state in job.ranks.items() if state.finished}

    def answered(answers: dict[int, Stack]) -> None:
        answers |= {rank: Stack(rank, "silent", []) for rank in poll.missing}
        done([stack for rank, stack in answers.items() if rank not in finished])

    seconds = _NATIVE_TIME if question.native else _FORCED_TIME if question.force else _LOOK_TIME
    poll = Poll(job, question, Stack, seconds, answered)
    return poll
