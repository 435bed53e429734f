"""Frees ranks that are blocked on one another at Ctrl-C, since no KeyboardInterrupt can be raised there.

It acts only while every living rank is blocked, and none has a handler of its own. Until then one that saves
may yet need the others.

once all have been still for   and                                       it
_LOOKS_TO_FREE                 some can be freed                         breaks their connections
_LOOKS_TO_END                  none has clean-up code, or is only slow   ends them
_LOOKS_TO_END                  otherwise                                 says so, and leaves all their grace
"""

import signal
from collections import Counter
from collections.abc import Callable

from rankrun._driver.observing import AttemptEnded, JobView, Observer, Reviewer, Stopping
from rankrun._driver.verdict import Ending
from rankrun._wire.loop import Timer
from rankrun._wire.messages import AskUnwinding, Unwinding

_MARK_TIME = 1.0  # a rank that holds the GIL cannot answer
_PAUSE = 0.25
_LOOKS_TO_FREE, _LOOKS_TO_END = 3, 7


class Releasing:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._timer: Timer | None = None
        self._holding: Callable[[], object] | None = None  # lets the signal go, once the ranks have answered
        self._unmarked: set[int] = set()  # their mark may have come after the signal
        self._is_hopeless = False
        self._at_first = 0  # how many ranks lived when the signal came
        self._states: dict[int, str] = {}  # the answers to the latest question
        self._still: Counter[int] = Counter()  # for how many looks
        self._told = False
        if job.decides:
            job.review(Reviewer(self._heed, self._mark))
            job.subscribe({Stopping: self._begin, Unwinding: self._heard, AttemptEnded: self._reset})

    @property
    def _living(self) -> list[int]:
        return [rank for rank, state in self._job.ranks.items() if state.pid and state.ended is None]

    def _mark(self, ending: Ending, done: Callable[[], object]) -> None:
        """Has the ranks note where they are. One that is still there later has not run its handler."""
        if ending.exit_code != 128 + signal.SIGINT or ending.status != "interrupted" or not self._living:
            done()
            return
        self._holding, self._unmarked = done, set(self._living)
        self._ask("mark", self._let_the_signal_go, _MARK_TIME)

    def _heed(self, ending: Ending) -> Ending:
        self._is_hopeless = ending.is_hopeless
        return ending

    def _let_the_signal_go(self) -> None:
        done, self._holding = self._holding, None
        if done:
            done()

    def _heard(self, answer: Unwinding) -> None:
        self._states[answer.rank] = answer.state
        if self._holding:
            self._unmarked.discard(answer.rank)
            if not self._unmarked:
                self._let_the_signal_go()

    def _begin(self, stopping: Stopping) -> None:
        self._reset(stopping)
        if stopping.signal == signal.SIGINT and self._living:
            self._at_first = len(self._living)
            self._timer = self._job.loop.later(_PAUSE, self._judge)

    def _judge(self) -> None:
        living = self._living
        self._still = Counter({rank: self._still[rank] + 1 for rank in living if self._states.get(rank)})
        looks = min((self._still[rank] for rank in living), default=0)
        states, step = {self._states.get(rank) for rank in living}, "look"
        has_lost_one = len(living) < self._at_first
        if has_lost_one and self._job.program.kind == "command":
            return  # its shell has ended, and its Python may be saving still
        # A GPU that is merely slow looks the same as one that waits in vain.
        doomed = {"stuck", "queued"} if has_lost_one or self._is_hopeless else {"stuck"}
        if looks >= _LOOKS_TO_FREE and "blocked" in states and "has work" not in states:
            step = "free"
        elif looks >= _LOOKS_TO_END and states <= doomed and self._unmarked.isdisjoint(living):
            step = "end"
        elif looks >= _LOOKS_TO_END and not self._told:
            self._told = True
            self._job.note(
                "the ranks are blocked in native code, where their handlers and clean-up code cannot start. "
                "They have their grace; Ctrl-C again ends it."
            )
        self._ask(step, self._judge)

    def _ask(self, step: str, then: Callable[[], object], seconds: float = _PAUSE) -> None:
        self._states = {}
        self._timer = self._job.loop.later(seconds, then)
        self._job.send(AskUnwinding(step))

    def _reset(self, _: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._holding, self._states, self._still, self._told = None, {}, Counter(), False


RELEASE = Observer(Releasing)
