"""Answers the ranks during one order, and keeps its time limit. It does no I/O, and is told the time.

    state      job's limit    event                                      next state
    starting   START_TIME     Begun, from the last rank                  running
    running    the test's     a step that fails, or loses a connection   ending
    ending     a few seconds  a skip or an xfail that explains the loss  running
    any                       OrderDone, from the last rank              done
    any                       a refusal                                  stopped
    any                       the rest wait at the store, in vain        stopped

Reused ranks begin in `running`, unless they may have to load the test. Under a debugger nothing leads to
`ending`. In any state the job may end by itself, by a crash or at its limit, and `accident` then tells
whether that was the test's fault.
"""

from collections.abc import Callable
from typing import Protocol

from rankrun._driver.api import Outcome, RankEvent
from rankrun._model.faults import UNFIRED
from rankrun._testing import protocol
from rankrun._testing.protocol import (
    CALL,
    COLLECTIVE,
    EXPECTED,
    FAILED,
    LOST,
    NEW_GROUP,
    NOTHING,
    PASSED,
    STORE,
    SUBTEST,
    TEARDOWN,
)
from rankrun._testing.results import OrderResult
from rankrun._wire.codec import Message

START_TIME = 600.0  # for imports, collection and the group, which are not on the test's clock
_CUT_SHORT = ("timeout", "deadlock", "interrupted")  # the statuses of a job that its caller ends

IsExpected = Callable[[bytes], bool]  # judges a failed step's payload, where only the caller can


class JobControls(Protocol):
    """The part of a Job that the tracker uses."""

    def tell(self, body: Message) -> None: ...
    def limit(self, seconds: float | None) -> None: ...
    def stop(self) -> None: ...


class OrderTracker:
    """Fills in an OrderResult from the ranks' events."""

    def __init__(
        self,
        job: JobControls,
        result: OrderResult,
        now: float,
        *,
        is_expected: IsExpected | None = None,
        debug: bool = False,
    ) -> None:
        self._job, self._result, self._steps = job, result, result.steps
        self._is_expected, self._debug = is_expected, debug
        self._clock_start = now
        self._begun = 0  # ranks
        self._waits: dict[int, str] = {}  # what each rank last said it waits for
        self._at_points: dict[int, str] = {}  # where each rank awaits its peers
        self._only_waiting = False  # before the limit, all ranks that were not done were waiting
        self._time_left: float | None = None  # set while ending
        self._stopped = False
        job.limit(result.limit if result.begun else START_TIME)

    @property
    def is_over(self) -> bool:
        return self._stopped or self._result.all_done

    def hear(self, event: RankEvent, now: float) -> None:
        self._record(event.rank, event.body, event.payload, now)
        self._settle_hopeless_points()
        if isinstance(event.body, protocol.WaitingFor):
            self._judge_waits(now)
        if not (self._stopped or self._debug) and (left := self._steps.time_left()) != self._time_left:
            self._time_left = left
            self._job.limit(left or max(self._result.limit - (now - self._clock_start), 0.1))

    def accident(self, outcome: Outcome) -> Outcome | None:
        """Returns how the job ended, unless that tells nothing which the ranks' own steps do not."""
        status, causes = outcome.report.status, outcome.report.causes
        if status == "ok" or (status in _CUT_SHORT and (self._stopped or self._time_left is not None)):
            return None
        if status == "timeout" and self._only_waiting and self._steps.excused:
            return None
        if self._result.unfired and self._steps.excused:  # the fault was due after the test's end
            causes = [one for one in causes if one.kind != UNFIRED]
            if not causes:
                return None
        left = {step.rank for step in self._steps.body() if step.kind != LOST} & set(self._result.done)
        causes = [one for one in causes if one.kind != "mismatch"]  # the call that the leavers never made
        if causes and all(cause.kind == "left_early" and left & set(cause.ranks) for cause in causes):
            return None
        return outcome

    def _record(self, rank: int, said: Message, payload: bytes, now: float) -> None:
        result, steps = self._result, self._steps
        match said:
            case protocol.StepDone(phase, point, kind):
                self._add_step(rank, phase, point, kind, payload)
            case protocol.OrderDone():
                if payload:
                    self._add_step(rank, TEARDOWN, TEARDOWN, PASSED, payload)
                result.done[rank] = said
            case protocol.Begun():
                self._begun += 1
                if steps.disconnected:  # this rank was not yet listening
                    self._job.tell(protocol.WatchWaits())
                if self._begun == steps.size:
                    result.begun, result.start_up = True, now - self._clock_start
                    self._restart_clock(result.limit, now)
            case protocol.SetLimit(seconds):
                self._restart_clock(seconds, now)
            case protocol.Raising():
                steps.raising.add(rank)
            case protocol.FaultRaised():
                steps.injected.add(rank)
            case protocol.Disconnecting():
                if not steps.disconnected:
                    self._job.tell(protocol.WatchWaits())
                steps.disconnected.add(rank)
            case protocol.AwaitingPeers(point):
                self._at_points[rank] = point
                self._job.tell(protocol.WatchWaits())
            case protocol.BetweenOrders() if rank in result.done:  # else it was sent before this order
                self._job.tell(protocol.WatchWaits())
            case protocol.WaitingFor(what):
                self._waits[rank] = what
            case protocol.WarningGiven():
                result.warnings.append(said)
            case protocol.LinesMeasured():
                result.coverage.append(payload)
            case protocol.CannotRun() | protocol.CollectionDiffers() | protocol.ExitPytest():
                result.refusal = said
                self._stop()

    def _add_step(self, rank: int, phase: str, point: str, kind: str, payload: bytes) -> None:
        if phase == SUBTEST:
            self._waits.pop(rank, None)
        if kind == FAILED and phase in (CALL, SUBTEST) and self._is_expected and self._is_expected(payload):
            kind = EXPECTED
        if self._steps.add(rank, phase, point, kind, payload):
            self._job.tell(protocol.PointSettled(point, all_came=True))

    def _settle_hopeless_points(self) -> None:
        """Releases the ranks at a point if all who might still come there are waiting themselves."""
        for point in set(self._at_points.values()):
            missing = self._steps.yet_to_reach(point)
            if all(self._waits.get(rank) or rank in self._at_points for rank in missing):
                self._job.tell(protocol.PointSettled(point, all_came=False))
                self._at_points = {rank: at for rank, at in self._at_points.items() if at != point}

    def _judge_waits(self, now: float) -> None:
        """Ends the waits of the remaining ranks, if they can only be waiting for ranks that are done."""
        done = self._result.done
        waits = {self._waits.get(rank, NOTHING) for rank in range(self._steps.size) if rank not in done}
        if not done or not waits:
            return
        if now - self._clock_start < self._result.limit:  # past the limit, being stopped stirs them
            self._only_waiting = NOTHING not in waits
        if waits == {NEW_GROUP} or (waits <= {NEW_GROUP, STORE} and self._steps.excused):
            self._stop()
        elif waits == {COLLECTIVE}:  # reused ranks that are done would stay connected for ever
            self._job.tell(protocol.Disconnect(list(done)))

    def _restart_clock(self, seconds: float, now: float) -> None:
        self._clock_start, self._result.limit = now, seconds
        if self._time_left is None:
            self._job.limit(seconds)

    def _stop(self) -> None:
        self._stopped = True
        self._job.stop()
