"""Asks every running rank one question, and does not wait for ever."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankrun._observers.diagnosis.messages import LookNative
from rankrun._wire.messages import Exited, GetStack, Message, Stack

if TYPE_CHECKING:
    from rankrun._driver.attempt import Attempt

_LOOK_TIME, _FORCED_TIME, _NATIVE_TIME = 3.0, 8.0, 65.0


class Poll:
    """Its owner passes on all messages. `done` is called once, with the answers by rank.

    The seconds count from the last answer, since those of thousands of ranks take long to read.
    """

    def __init__(
        self,
        attempt: "Attempt",
        question: Message,
        answer: type,
        seconds: float,
        done: Callable[[dict[int, Any]], object],
    ) -> None:
        self._answer, self._done = answer, done
        self._answers: dict[int, Any] = {}
        self.missing = {rank for rank, state in enumerate(attempt.ranks) if state.pid and state.ended is None}
        self.over = False
        self._loop, self._seconds, self._heard = attempt.loop, seconds, attempt.loop.now()
        self._timer = attempt.loop.later(seconds if self.missing else 0, self._expire)
        attempt.send(question)

    def hear(self, message: Message) -> None:
        if self.over or not isinstance(message, self._answer | Exited) or message[0] not in self.missing:
            return
        self.missing.remove(message[0])
        self._heard = self._loop.now()
        if not isinstance(message, Exited):
            self._answers[message[0]] = message
        if not self.missing:
            self._end()

    def cancel(self) -> None:
        self.over = True
        self._timer.cancel()

    def _expire(self) -> None:
        left = self._heard + self._seconds - self._loop.now()
        if self.missing and left > 0:
            self._timer = self._loop.later(left, self._expire)
        else:
            self._end()

    def _end(self) -> None:
        self.cancel()
        self._done(self._answers)


def look(attempt: "Attempt", question: GetStack | LookNative, done: Callable[[list[Stack]], object]) -> Poll:
    """Where every rank is whose program still runs. One that does not answer in time is silent."""
    # As of now, since a forced look can wake a rank, which may then even finish.
    finished = {rank for rank, state in enumerate(attempt.ranks) if state.finished}

    def answered(answers: dict[int, Stack]) -> None:
        answers |= {rank: Stack(rank, "silent", []) for rank in poll.missing}
        done([seen for rank, seen in answers.items() if rank not in finished])

    seconds = (
        _NATIVE_TIME if isinstance(question, LookNative) else _FORCED_TIME if question.force else _LOOK_TIME
    )
    poll = Poll(attempt, question, Stack, seconds, answered)
    return poll
