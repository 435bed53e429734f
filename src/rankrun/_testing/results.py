"""Holds what the ranks have reported of one order, and decides which report leads. No I/O and no clock.

One rank's failure soon makes its peers fail too, and reports arrive in any order. So the strongest kind
of result leads, and among equals one that came before any peer had disconnected.
"""

from collections.abc import Iterable
from typing import NamedTuple

from rankrun._driver.api import Outcome
from rankrun._model.faults import UNFIRED
from rankrun._model.report import Report
from rankrun._model.stack_groups import name_ranks
from rankrun._testing import protocol
from rankrun._testing.protocol import (
    CALL,
    EXPECTED,
    FAILED,
    KINDS,
    LOST,
    PASSED,
    SETUP,
    SKIPPED,
    SUBTEST,
    TEARDOWN,
)
from rankrun._wire.messages import NotPreloaded

PEER_TIME = 1.0  # for the other ranks to show a failure of their own
TEARDOWN_TIME = 5.0  # after a failure
CULPRIT_TIME = 5.0  # for the rank behind a lost connection, which may be in a slow finally


class StepResult(NamedTuple):
    """One rank's result for a phase or a subtest."""

    rank: int
    phase: str
    point: str  # ranks that report the same point are in step there
    kind: str
    late: bool  # another rank had disconnected before, so this may be a consequence
    payload: bytes


class StepResults:
    """The steps of all ranks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.all: list[StepResult] = []
        self.disconnected: set[int] = set()
        self.raising: set[int] = set()  # have begun to write up an exception
        self.injected: set[int] = set()  # have failed with the error of `inject=`
        self._points: dict[str, list[StepResult]] = {}
        self._trouble: list[StepResult] = []  # those that did not pass
        self._past_call: set[int] = set()

    def add(self, rank: int, phase: str, point: str, kind: str, payload: bytes = b"") -> bool:
        """Returns True if every rank has now reached this point, and some wait to hear so."""
        step = StepResult(rank, phase, point, kind, bool(self.disconnected - {rank}), payload)
        self.all.append(step)
        if kind != PASSED:
            self._trouble.append(step)
        if phase in (CALL, TEARDOWN) or (phase == SETUP and kind != PASSED):
            self._past_call.add(rank)
        here = self._points.setdefault(point, [])
        here.append(step)
        return len(here) == self.size and any(other.kind != PASSED for other in here)

    @property
    def all_past_call(self) -> bool:
        return len(self._past_call) == self.size

    @property
    def harmless(self) -> bool:
        """Whether nothing was reported that could have left the ranks out of step."""
        return not self.disconnected and all(step.kind == SKIPPED for step in self._trouble)

    @property
    def excused(self) -> bool:
        """Whether a rank has left the test by a skip or an expected failure."""
        return any(step.kind in (EXPECTED, SKIPPED) for step in self._decisive())

    def time_left(self) -> float | None:
        """Returns how long the ranks get from now on, or None if they may run to their end.

        They may after a skip or an expected failure, since a real failure of theirs would outrank it.
        """
        kinds = {step.kind for step in self._decisive()}
        if FAILED in kinds:
            return TEARDOWN_TIME if len(self._past_call | self.raising) == self.size else PEER_TIME
        return CULPRIT_TIME if kinds == {LOST} else None

    def yet_to_reach(self, point: str) -> set[int]:
        """Returns the ranks that are still in the test's body, and have not come to this point."""
        return set(range(self.size)) - {step.rank for step in self._points[point]} - self._past_call

    def of(self, phase: str) -> list[StepResult]:
        return sorted((step for step in self.all if step.phase == phase), key=lambda step: step.rank)

    def body(self) -> list[StepResult]:
        """Returns why the test did not pass before its teardown, the leading reason first."""
        steps = self._decisive()
        own = [step for step in steps if step.phase != SUBTEST]
        # A subtest speaks for the whole test when its rank disconnected, and that cut the test short.
        cut_short = not self.all_past_call or any(step.kind == LOST for step in self._trouble)
        return _ranked(steps if cut_short else own)

    def teardown(self) -> list[StepResult]:
        """Returns the teardowns that did not pass, but no lost connection that an earlier step explains."""
        explained = any(step.phase != TEARDOWN for step in self._trouble)
        steps = [step for step in self._trouble if step.phase == TEARDOWN]
        return _ranked(step for step in steps if not (explained and step.kind == LOST))

    def subtests(self) -> list[list[StepResult]]:
        """Returns the ranks' results, the leading one first, for each subtest that no lost peer spoiled."""
        found = [_ranked(steps) for steps in self._points.values() if steps[0].phase == SUBTEST]
        leader = self.body()[:1]
        return [
            steps
            for steps in found
            if steps[0] not in leader
            and steps[0].kind != LOST
            and (steps[0].kind != PASSED or len(steps) == self.size)
        ]

    def reached(self, ranks: Iterable[int]) -> str:
        """Returns the phase to which a crash or a time-out of these ranks belongs."""
        if self.all_past_call:
            return TEARDOWN
        set_up = {step.rank for step in self.of(SETUP)}
        return CALL if set_up and set_up >= set(ranks) else SETUP

    def _decisive(self) -> list[StepResult]:
        """Returns the steps that ended a rank's test. It goes on after a subtest that all left together."""
        return [
            step
            for step in self._trouble
            if step.phase in (SETUP, CALL)
            or (step.phase == SUBTEST and (step.rank in self.disconnected or step.kind == LOST))
        ]


class OrderResult:
    """All that has come of one order: the ranks' steps and output, and how the job ended if it did."""

    def __init__(self, size: int, limit: float, *, begun: bool = False) -> None:
        self.steps = StepResults(size)
        self.done: dict[int, protocol.OrderDone] = {}  # by rank
        self.output: dict[tuple[int, int], str] = {}  # by rank and stream
        self.warnings: list[protocol.WarningGiven] = []
        self.coverage: list[bytes] = []
        self.not_preloaded: list[NotPreloaded] = []
        self.refusal: protocol.Refusal | None = None
        self.accident: Outcome | None = None  # a crash, a time-out, a deadlock or a job that did not start
        self.report: Report | None = None  # if the job has ended with this order
        self.begun = begun  # by all ranks
        self.limit = limit  # seconds
        self.start_up = self.seconds = 0.0  # until all had begun, and from then on

    @property
    def all_done(self) -> bool:
        return len(self.done) == self.steps.size

    @property
    def deserted(self) -> str:
        """Why the test did not come to its end, where no step and no accident says."""
        if self.accident or self.all_done or self.steps.all_past_call:
            return ""
        return f"{name_ranks(self.done)} left the test while the others waited to form a group"

    @property
    def killed_beforehand(self) -> bool:
        """Whether a rank was killed from outside before it reported anything of this order."""
        heard = {step.rank for step in self.steps.all}
        causes = self.accident.report.causes if self.accident else []
        killed = (
            it for it in causes if it.kind == "signal" and (not it.traceback or "SIGKILL" in it.message)
        )
        return any(not heard & set(it.ranks) for it in killed)

    @property
    def crashed(self) -> bool:
        return self.accident is not None and self.accident.report.status == "failed"

    @property
    def unfired(self) -> bool:
        """Whether the job has ended without one of the faults that were asked for."""
        return self.report is not None and any(cause.kind == UNFIRED for cause in self.report.causes)

    @property
    def accident_leads(self) -> bool:
        """Whether there was an accident, and no rank's own failure came before it."""
        return self.accident is not None and all(step.kind != FAILED for step in self.steps.body())

    def accident_phase(self) -> str:
        assert self.accident is not None
        if self.unfired and self.steps.all_past_call and not self.crashed and self.steps.of(CALL):
            return CALL
        blamed = [rank for cause in self.accident.report.causes for rank in cause.ranks]
        return self.steps.reached(blamed if self.crashed and blamed else range(self.steps.size))


def _ranked(steps: Iterable[StepResult]) -> list[StepResult]:
    return sorted(steps, key=lambda step: (KINDS.index(step.kind), step.late, step.rank))
