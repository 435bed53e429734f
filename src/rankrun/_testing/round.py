"""What has come of one order to a test's ranks."""

from typing import Any

from rankrun._driver.api import Outcome
from rankrun._model.stack_groups import name_ranks
from rankrun._testing.tally import FAILED, Tally


class Round:
    def __init__(self, size: int, limit: float) -> None:
        self.tally = Tally(size)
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
        if self.accident or len(self.facts) == self.tally.size or self.tally.all_past_call:
            return ""
        return f"{name_ranks(self.facts)} left the test while the others waited to form a group"

    @property
    def never_began(self) -> bool:
        """For kept ranks: whether one was killed from outside before it reported anything of this test."""
        heard = {step.rank for step in self.tally.steps}
        causes = self.accident.report.causes if self.accident else []
        return any(it.kind == "signal" and not it.traceback and not heard & set(it.ranks) for it in causes)

    @property
    def crashed(self) -> bool:
        return self.accident is not None and self.accident.report.status == "failed"

    @property
    def accident_leads(self) -> bool:
        return self.accident is not None and all(step.kind != FAILED for step in self.tally.body())

    def accident_phase(self) -> str:
        assert self.accident is not None
        blamed = [rank for cause in self.accident.report.causes for rank in cause.ranks]
        return self.tally.reached(blamed if self.crashed and blamed else range(self.tally.size))
