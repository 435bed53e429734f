"""The caller's side of a test: gives orders to one job's ranks and gathers what comes of them."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankrun._driver.api import Outcome, OutputSink
from rankrun._model.stacks import before_crash
from rankrun._testing import measuring
from rankrun._testing.protocol import Words
from rankrun._testing.results import CALL, EXPECTED, FAILED, LOST, PASSED, SUBTEST, TEARDOWN, OrderResult
from rankrun._testing.settings import Settings

if TYPE_CHECKING:
    from rankrun._driver.api import Job

START_TIME = 600.0  # for imports, collection and the group, which are not on the test's clock
_CHECK_TIME = 5.0
_CUT_SHORT = ("timeout", "deadlock", "interrupted")
_AT_THE_STORE = {"group", "store"}  # waits that no closed connection ends

IsExpected = Callable[[bytes], bool]  # of a failed step's payload, where only the caller can tell


class CapturedOutput(OutputSink):
    """Holds what the ranks print until the test is over."""

    def __init__(self, capturing: bool) -> None:
        self.captures = capturing
        self._chunks: list[tuple[int, int, bytes]] = []

    @property
    def is_silent(self) -> bool:
        return self.captures and not self._chunks

    def write(self, rank: int, stream: int, data: bytes) -> None:
        if self.captures:
            self._chunks.append((rank, stream, data))

    def take(self) -> dict[tuple[int, int], str]:
        count = len(self._chunks)  # the driver's thread may be adding more
        streams: dict[tuple[int, int], bytearray] = {}
        for rank, stream, data in self._chunks[:count]:
            streams.setdefault((rank, stream), bytearray()).extend(data)
        del self._chunks[:count]
        return {key: streams[key].decode(errors="replace") for key in sorted(streams)}


class WorkerJob:
    def __init__(
        self, job: "Job", settings: Settings, printed: CapturedOutput, on_end: Callable[[], object]
    ) -> None:
        self.job, self.settings = job, settings
        self.alive = True
        self._printed, self._on_end = printed, on_end
        self._fresh = True

    def run(
        self,
        order: dict[str, Any],
        payload: bytes,
        limit: float,
        *,
        last: bool,
        is_expected: IsExpected | None = None,
    ) -> OrderResult:
        """With `last` the ranks leave afterwards. They also go if the order ends badly."""
        order_result = OrderResult(self.settings.n, limit)
        common = {"backend": self.settings.backend, "gpus": self.settings.gpus or 0, "last": last}
        coverage = measuring.wanted() if order.get("measure", True) else None
        started = time.monotonic()
        try:
            self.job.limit(START_TIME if self._fresh else limit)
            order_result.begun, self._fresh = not self._fresh, False
            self.job.tell(Words(["order", {**order, **common, "coverage": coverage}]), payload)
            harmless = _Follower(self.job, order_result, is_expected, hurry=not order.get("debug")).follow()
            if last or len(order_result.facts) < self.settings.n:
                order_result.accident = _accident(self._finish(), order_result, harmless)
            else:
                self.job.limit(None)
                # Output that the agents have read can lag only behind other output.
                if not self._printed.is_silent or any(
                    facts["unread"] for facts in order_result.facts.values()
                ):
                    self.job.sync()
        except BaseException:
            self.stop()
            raise
        order_result.seconds = time.monotonic() - started - order_result.start_up
        order_result.output = self._printed.take()
        for cause in order_result.accident.report.causes if order_result.accident else ():
            for key in [(rank, 2) for rank in cause.ranks if cause.kind == "signal" and cause.traceback]:
                order_result.output[key] = before_crash(
                    order_result.output.get(key, "")
                )  # the report has the stack
        order_result.output = {key: text for key, text in order_result.output.items() if text}
        for facts in order_result.facts.values():
            if "coverage" in facts:
                measuring.merge(facts.pop("coverage"), order.get("context"))
        return order_result

    def in_step(self, after: OrderResult) -> bool:
        """Whether the ranks are fit for another test."""
        counts = {facts["operations"] for facts in after.facts.values()}
        if not self.alive or not after.results.harmless or None in counts:
            return False
        if len(counts) == 1:
            return True
        # Sends and receives count too, so the ranks may rightly differ.
        checked = self.run({"check": True}, b"", _CHECK_TIME, last=False)
        return self.alive and all(facts["in_step"] for facts in checked.facts.values())

    def is_waiting(self) -> bool:
        """False if the ranks are gone, as when something killed one between two tests."""
        if self.alive and self.job.ended:
            self._finish()
        return self.alive

    def stop(self) -> None:
        if self.alive:
            self.job.stop()
            self._finish()

    def _finish(self) -> Outcome:
        self.alive = False
        try:
            return self.job.wait()
        finally:
            self._on_end()


class _Follower:
    """Answers what the ranks say during one round, and keeps its time limit."""

    def __init__(
        self, job: "Job", order_result: OrderResult, is_expected: IsExpected | None, *, hurry: bool
    ) -> None:
        self._job, self._result, self._hurry = job, order_result, hurry
        self._is_expected = is_expected
        self._began = time.monotonic()
        self._begun = 0
        self._stranded: dict[int, str] = {}  # with what each waits for
        self._awaiting: dict[int, str] = {}  # with the point at which each waits for the others
        self._patience: float | None = None

    def follow(self) -> tuple[str, ...]:
        """Gives the statuses with which the job may now end by no fault of the test's."""
        order_result, only_waiting = self._result, False
        while len(order_result.facts) < order_result.results.size and (heard := self._job.next()):
            [words] = heard.body
            self._hear(heard.rank, heard.payload, *words)
            self._end_vain_meetings()
            waits = self._waits() if words[0] == "stranded" else set()
            if waits and time.monotonic() - self._began < order_result.limit:  # being stopped stirs them
                only_waiting = all(waits)
            in_vain = waits == {"group"} or (
                waits and waits <= _AT_THE_STORE and order_result.results.excused
            )
            if order_result.refusal or in_vain:
                self._job.stop()
                return _CUT_SHORT
            if waits == {"collective"}:  # kept ranks that have finished would stay connected for ever
                self._job.tell(Words(["part", list(order_result.facts)]))
            if self._hurry and (patience := order_result.results.patience()) != self._patience:
                self._patience = patience
                self._job.limit(patience or self._remaining())
        if self._patience is not None:
            return _CUT_SHORT
        return ("timeout",) if only_waiting and order_result.results.excused else ()

    def _hear(self, rank: int, payload: bytes, word: str, *details: Any) -> None:
        order_result, results = self._result, self._result.results
        if word == "step":
            phase, point, kind = details
            if phase == SUBTEST:
                self._stranded.pop(rank, None)
            if (
                kind == FAILED
                and phase in (CALL, SUBTEST)
                and self._is_expected
                and self._is_expected(payload)
            ):
                kind = EXPECTED
            if results.add(rank, phase, point, kind, payload):
                self._job.tell(Words(["met", point]))
        elif word == "ended":
            if split := details[0]:
                self._hear(rank, payload[:split], "step", TEARDOWN, TEARDOWN, PASSED)
            order_result.facts[rank] = json.loads(payload[split:])
        elif word == "begun":
            self._begun += 1
            if results.parted:  # it was not yet listening
                self._job.tell(Words(["watch", None]))
            if self._begun == results.size:
                order_result.begun, order_result.start_up = True, time.monotonic() - self._began
                self._restart(order_result.limit)
        elif word == "raised":
            results.raised.add(rank)
        elif word == "limit":
            self._restart(details[0])
        elif word == "parting":
            if not results.parted:
                self._job.tell(Words(["watch", None]))
            results.parted.add(rank)
        elif word == "awaiting":
            self._awaiting[rank] = details[0]
            self._job.tell(Words(["watch", None]))
        elif word == "stranded":
            self._stranded[rank] = details[0]
        elif word == "idle" and rank in order_result.facts:
            self._job.tell(Words(["watch", None]))
        elif word == "refused":
            order_result.refusal = details[0], details[1]

    def _end_vain_meetings(self) -> None:
        """A rank need not wait at a point if all who might still come are waiting themselves."""
        for point in set(self._awaiting.values()):
            missing = self._result.results.yet_to_reach(point)
            if all(self._stranded.get(rank) or rank in self._awaiting for rank in missing):
                self._job.tell(Words(["unmet", point]))  # which means nothing after "met"
                self._awaiting = {rank: at for rank, at in self._awaiting.items() if at != point}

    def _waits(self) -> set[str]:
        """Of the ranks that have not finished, once some have."""
        rest = set(range(self._result.results.size)) - set(self._result.facts)
        return {self._stranded.get(rank, "") for rank in rest} if self._result.facts else set()

    def _restart(self, seconds: float) -> None:
        self._began, self._result.limit = time.monotonic(), seconds
        if self._patience is None:
            self._job.limit(seconds)

    def _remaining(self) -> float:
        return max(self._result.limit - (time.monotonic() - self._began), 0.1)


def _accident(outcome: Outcome, order_result: OrderResult, harmless: tuple[str, ...]) -> Outcome | None:
    """None if the job's end tells nothing that the ranks' own reports do not."""
    status, causes = outcome.report.status, outcome.report.causes
    if status == "ok" or status in harmless:
        return None
    excused = {step.rank for step in order_result.results.body() if step.kind != LOST} & set(
        order_result.facts
    )
    if causes and all(cause.kind == "left_early" and excused & set(cause.ranks) for cause in causes):
        return None
    return outcome
