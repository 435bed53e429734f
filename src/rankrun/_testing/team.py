"""The caller's side of a test: gives orders to one job's ranks and gathers what comes of them."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankrun._driver.api import Outcome, OutputSink
from rankrun._model.stacks import before_crash
from rankrun._testing import measuring
from rankrun._testing.round import Round
from rankrun._testing.settings import Settings
from rankrun._testing.tally import CALL, EXPECTED, FAILED, LOST, PASSED, SUBTEST, TEARDOWN
from rankrun._testing.words import Words

if TYPE_CHECKING:
    from rankrun._driver.api import Job

START_TIME = 600.0  # for imports, collection and the group, which are not on the test's clock
_CHECK_TIME = 5.0
_CUT_SHORT = ("timeout", "deadlock", "interrupted")
_AT_THE_STORE = {"group", "store"}  # waits that no closed connection ends

IsExpected = Callable[[bytes], bool]  # of a failed step's payload, where only the caller can tell


class Printed(OutputSink):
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


class Team:
    def __init__(
        self, job: "Job", settings: Settings, printed: Printed, on_end: Callable[[], object]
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
    ) -> Round:
        """With `last` the ranks leave afterwards. They also go if the order ends badly."""
        round_ = Round(self.settings.n, limit)
        common = {"backend": self.settings.backend, "gpus": self.settings.gpus or 0, "last": last}
        coverage = measuring.wanted() if order.get("measure", True) else None
        started = time.monotonic()
        try:
            self.job.limit(START_TIME if self._fresh else limit)
            round_.begun, self._fresh = not self._fresh, False
            self.job.tell(Words(["order", {**order, **common, "coverage": coverage}]), payload)
            harmless = _Follower(self.job, round_, is_expected, hurry=not order.get("debug")).follow()
            if last or len(round_.facts) < self.settings.n:
                round_.accident = _accident(self._finish(), round_, harmless)
            else:
                self.job.limit(None)
                # Output that the agents have read can lag only behind other output.
                if not self._printed.is_silent or any(facts["unread"] for facts in round_.facts.values()):
                    self.job.sync()
        except BaseException:
            self.stop()
            raise
        round_.seconds = time.monotonic() - started - round_.start_up
        round_.output = self._printed.take()
        for cause in round_.accident.report.causes if round_.accident else ():
            for key in [(rank, 2) for rank in cause.ranks if cause.kind == "signal" and cause.traceback]:
                round_.output[key] = before_crash(round_.output.get(key, ""))  # the report has the stack
        round_.output = {key: text for key, text in round_.output.items() if text}
        for facts in round_.facts.values():
            if "coverage" in facts:
                measuring.merge(facts.pop("coverage"), order.get("context"))
        return round_

    def in_step(self, after: Round) -> bool:
        """Whether the ranks are fit for another test."""
        counts = {facts["operations"] for facts in after.facts.values()}
        if not self.alive or not after.tally.harmless or None in counts:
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

    def __init__(self, job: "Job", round_: Round, is_expected: IsExpected | None, *, hurry: bool) -> None:
        self._job, self._round, self._hurry = job, round_, hurry
        self._is_expected = is_expected
        self._began = time.monotonic()
        self._begun = 0
        self._stranded: dict[int, str] = {}  # with what each waits for
        self._awaiting: dict[int, str] = {}  # with the point at which each waits for the others
        self._patience: float | None = None

    def follow(self) -> tuple[str, ...]:
        """Gives the statuses with which the job may now end by no fault of the test's."""
        round_, only_waiting = self._round, False
        while len(round_.facts) < round_.tally.size and (heard := self._job.next()):
            [words] = heard.body
            self._hear(heard.rank, heard.payload, *words)
            self._end_vain_meetings()
            waits = self._waits() if words[0] == "stranded" else set()
            if waits and time.monotonic() - self._began < round_.limit:  # being stopped stirs them
                only_waiting = all(waits)
            in_vain = waits == {"group"} or (waits and waits <= _AT_THE_STORE and round_.tally.excused)
            if round_.refusal or in_vain:
                self._job.stop()
                return _CUT_SHORT
            if waits == {"collective"}:  # kept ranks that have finished would stay connected for ever
                self._job.tell(Words(["part", list(round_.facts)]))
            if self._hurry and (patience := round_.tally.patience()) != self._patience:
                self._patience = patience
                self._job.limit(patience or self._remaining())
        if self._patience is not None:
            return _CUT_SHORT
        return ("timeout",) if only_waiting and round_.tally.excused else ()

    def _hear(self, rank: int, payload: bytes, word: str, *details: Any) -> None:
        round_, tally = self._round, self._round.tally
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
            if tally.add(rank, phase, point, kind, payload):
                self._job.tell(Words(["met", point]))
        elif word == "ended":
            if split := details[0]:
                self._hear(rank, payload[:split], "step", TEARDOWN, TEARDOWN, PASSED)
            round_.facts[rank] = json.loads(payload[split:])
        elif word == "begun":
            self._begun += 1
            if tally.parted:  # it was not yet listening
                self._job.tell(Words(["watch", None]))
            if self._begun == tally.size:
                round_.begun, round_.start_up = True, time.monotonic() - self._began
                self._restart(round_.limit)
        elif word == "raised":
            tally.raised.add(rank)
        elif word == "limit":
            self._restart(details[0])
        elif word == "parting":
            if not tally.parted:
                self._job.tell(Words(["watch", None]))
            tally.parted.add(rank)
        elif word == "awaiting":
            self._awaiting[rank] = details[0]
            self._job.tell(Words(["watch", None]))
        elif word == "stranded":
            self._stranded[rank] = details[0]
        elif word == "idle" and rank in round_.facts:
            self._job.tell(Words(["watch", None]))
        elif word == "refused":
            round_.refusal = details[0], details[1]

    def _end_vain_meetings(self) -> None:
        """A rank need not wait at a point if all who might still come are waiting themselves."""
        for point in set(self._awaiting.values()):
            missing = self._round.tally.yet_to_reach(point)
            if all(self._stranded.get(rank) or rank in self._awaiting for rank in missing):
                self._job.tell(Words(["unmet", point]))  # which means nothing after "met"
                self._awaiting = {rank: at for rank, at in self._awaiting.items() if at != point}

    def _waits(self) -> set[str]:
        """Of the ranks that have not finished, once some have."""
        rest = set(range(self._round.tally.size)) - set(self._round.facts)
        return {self._stranded.get(rank, "") for rank in rest} if self._round.facts else set()

    def _restart(self, seconds: float) -> None:
        self._began, self._round.limit = time.monotonic(), seconds
        if self._patience is None:
            self._job.limit(seconds)

    def _remaining(self) -> float:
        return max(self._round.limit - (time.monotonic() - self._began), 0.1)


def _accident(outcome: Outcome, round_: Round, harmless: tuple[str, ...]) -> Outcome | None:
    """None if the job's end tells nothing that the ranks' own reports do not."""
    status, causes = outcome.report.status, outcome.report.causes
    if status == "ok" or status in harmless:
        return None
    excused = {step.rank for step in round_.tally.body() if step.kind != LOST} & set(round_.facts)
    if causes and all(cause.kind == "left_early" and excused & set(cause.ranks) for cause in causes):
        return None
    return outcome
