"""What the ranks have reported of one test, and what follows from it. No I/O and no clock."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from rankrun._model.stack_groups import name_ranks

if TYPE_CHECKING:
    from rankrun._driver.api import Outcome

SETUP, SUBTEST, CALL, TEARDOWN = "setup", "subtest", "call", "teardown"

# A failure outranks an expected one, that a skip, and that an error which only shows a peer's absence.
FAILED, EXPECTED, SKIPPED, LOST, PASSED = _KINDS = "failed", "expected", "skipped", "lost", "passed"

_PEER_TIME = 1.0  # for the other ranks to show a failure of their own
TEARDOWN_TIME = 5.0  # after a failure
_CULPRIT_TIME = 5.0  # it may be in a slow finally


class Step(NamedTuple):
    """One rank's result for a phase or a subtest."""

    rank: int
    phase: str
    point: str  # ranks that report the same point are in step there
    kind: str
    late: bool  # some rank had closed its connections before, so this may be a consequence
    payload: bytes


class StepResults:
    def __init__(self, size: int) -> None:
        self.size = size
        self.steps: list[Step] = []
        self.parted: set[int] = set()  # have closed their connections
        self.raised: set[int] = set()  # are writing up an exception, which can take a while
        self._points: dict[str, list[Step]] = {}
        self._trouble: list[Step] = []
        self._past_call: set[int] = set()

    def add(self, rank: int, phase: str, point: str, kind: str, payload: bytes = b"") -> bool:
        """True if every rank has now reached this point, and some wait to hear so."""
        step = Step(rank, phase, point, kind, bool(self.parted - {rank}), payload)
        self.steps.append(step)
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
        """Nothing happened that could have left the ranks out of step."""
        return not self.parted and all(step.kind == SKIPPED for step in self._trouble)

    @property
    def excused(self) -> bool:
        """Whether a rank has left the test by a skip or an expected failure."""
        return any(step.kind in (EXPECTED, SKIPPED) for step in self._decisive())

    def patience(self) -> float | None:
        """How long the ranks get from now on, or None if they may run to their end.

        They may after a skip or an expected failure, since a real failure of theirs would outrank it.
        """
        kinds = {step.kind for step in self._decisive()}
        if FAILED in kinds:
            return TEARDOWN_TIME if len(self._past_call | self.raised) == self.size else _PEER_TIME
        return _CULPRIT_TIME if kinds == {LOST} else None

    def yet_to_reach(self, point: str) -> set[int]:
        """The ranks that are still in the test's body, and have not come to this point."""
        return set(range(self.size)) - {step.rank for step in self._points[point]} - self._past_call

    def of(self, phase: str) -> list[Step]:
        return sorted((step for step in self.steps if step.phase == phase), key=lambda step: step.rank)

    def body(self) -> list[Step]:
        """Why the test did not pass before its teardown, the leading reason first."""
        steps = self._decisive()
        own = [step for step in steps if step.phase != SUBTEST]
        # A subtest speaks for the whole test when its rank's parting cut the test short.
        cut_short = not self.all_past_call or any(step.kind == LOST for step in self._trouble)
        return _ranked(steps if cut_short else own)

    def teardown(self) -> list[Step]:
        explained = any(step.phase != TEARDOWN for step in self._trouble)
        steps = [step for step in self._trouble if step.phase == TEARDOWN]
        return _ranked(step for step in steps if not (explained and step.kind == LOST))

    def subtests(self) -> list[list[Step]]:
        """For each, the ranks' results, the leading one first. None that a parting has spoiled."""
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
        """The phase to which a crash or a time-out of these ranks belongs."""
        if self.all_past_call:
            return TEARDOWN
        set_up = {step.rank for step in self.of(SETUP)}
        return CALL if set_up and set_up >= set(ranks) else SETUP

    def _decisive(self) -> list[Step]:
        """A subtest that all ranks left together lets the test go on."""
        return [
            step
            for step in self._trouble
            if step.phase in (SETUP, CALL)
            or (step.phase == SUBTEST and (step.rank in self.parted or step.kind == LOST))
        ]


class OrderResult:
    def __init__(self, size: int, limit: float) -> None:
        self.results = StepResults(size)
        self.output: dict[tuple[int, int], str] = {}  # by rank and stream
        self.facts: dict[int, dict[str, Any]] = {}  # of the ranks that carried it out
        self.refusal: tuple[str, str] | None = None  # its kind, such as skip or error, and the details
        self.accident: Outcome | None = None  # a crash, a time-out, a deadlock or a job that did not start
        self.begun = False  # by all ranks
        self.limit = limit  # seconds
        self.start_up = self.seconds = 0.0  # until then, and from then on

    @property
    def deserted(self) -> str:
        """Why the test did not come to its end, where no report and no accident says."""
        if self.accident or len(self.facts) == self.results.size or self.results.all_past_call:
            return ""
        return f"{name_ranks(self.facts)} left the test while the others waited to form a group"

    @property
    def never_began(self) -> bool:
        """For kept ranks: whether one was killed from outside before it reported anything of this test."""
        heard = {step.rank for step in self.results.steps}
        causes = self.accident.report.causes if self.accident else []
        return any(it.kind == "signal" and not it.traceback and not heard & set(it.ranks) for it in causes)

    @property
    def crashed(self) -> bool:
        return self.accident is not None and self.accident.report.status == "failed"

    @property
    def accident_leads(self) -> bool:
        return self.accident is not None and all(step.kind != FAILED for step in self.results.body())

    def accident_phase(self) -> str:
        assert self.accident is not None
        blamed = [rank for cause in self.accident.report.causes for rank in cause.ranks]
        return self.results.reached(blamed if self.crashed and blamed else range(self.results.size))


def _ranked(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: (_KINDS.index(step.kind), step.late, step.rank))
