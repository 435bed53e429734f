"""Finds the ranks where a NaN began. A step later it is everywhere, so all are heard before any is named."""

from dataclasses import replace

from rankrun._driver.observing import JobView
from rankrun._driver.verdict import Ending
from rankrun._model.report import Finding
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.insight.training.messages import PLACES, AskNonFinite, NonFinite
from rankrun._observers.poll import Poll
from rankrun._wire.loop import Callback

_ANSWER_TIME = 1.0


class Origin:
    def __init__(self, job: JobView) -> None:
        self._job, self._size = job, len(job.ranks)
        self._first: tuple[int, int, int] | None = None  # the turn, the place and the step
        self._ranks: set[int] = set()
        self._did_harm = self._is_failing = False
        self._poll: Poll | None = None
        self._then: Callback = lambda: None

    def hear(self, news: NonFinite) -> None:
        moment = news.turn, news.place, news.step
        if news.step >= 0 and 0 <= news.place < len(PLACES):
            if not self._first or moment[:2] < self._first[:2]:
                self._first, self._ranks = moment, set()
            if moment[:2] == self._first[:2]:
                self._ranks.add(news.rank)
        self._did_harm |= news.did_harm
        if not self._poll:
            self._ask()

    def failed(self) -> None:
        """Asks now, while the rank that failed is still there."""
        if not self._is_failing:
            self._is_failing = True
            self._ask()

    def when_known(self, done: Callback) -> None:
        if self._poll and not self._poll.over:
            self._then = done
        else:
            done()

    def revise(self, ending: Ending) -> Ending:
        self._then = lambda: None
        if ending.status != "failed" or not (said := self._said()):
            return ending
        remark = f"Earlier, {said}."
        if self._is_failing and ending.blames:
            (first, *rest), ranks = ending.blames, ending.causes[0].ranks
            own = [rank for rank in ranks if rank in self._ranks]
            if own and (others := [rank for rank in ranks if rank not in self._ranks]):
                cause = replace(first.cause, ranks=own, host=self._job.ranks[own[0]].host)
                ending = ending._replace(blames=[first._replace(cause=cause), *rest])
                remark += f" It spread, and {name_ranks(others)} then failed in the same way."
        return ending._replace(remark="\n\n".join(filter(None, [ending.remark, remark])))

    def close(self) -> None:
        if self._poll:
            self._poll.cancel()
        self._find(quietly=True)

    def _ask(self) -> None:
        if self._poll:
            self._poll.cancel()
        self._poll = Poll(self._job, AskNonFinite(self._is_failing), NonFinite, _ANSWER_TIME, self._answered)

    def _answered(self, _: object) -> None:
        self._find(quietly=self._job.troubled or self._is_failing)
        then, self._then = self._then, lambda: None
        then()

    def _said(self) -> str:
        if not self._first or not (self._did_harm or self._is_failing):
            return ""
        _, place, step = self._first
        others = ", before any other rank's" * (len(self._ranks) < self._size)
        return f"the {PLACES[place]} of {name_ranks(self._ranks)} was not finite at step {step}{others}"

    def _find(self, *, quietly: bool) -> None:
        if self._first and (said := self._said()):
            message = said + ". The model now has NaN parameters" * self._did_harm
            finding = Finding("non_finite", sorted(self._ranks), message, step=self._first[2])
            self._job.find(finding.kind, finding, quietly=quietly)
