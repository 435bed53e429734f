"""The caller's state machine for one order, with no processes and no clock."""

from types import SimpleNamespace

import pytest

from rankrun._driver.api import Outcome, RankEvent
from rankrun._testing import protocol as p
from rankrun._testing.results import CULPRIT_TIME, PEER_TIME, TEARDOWN_TIME, OrderResult
from rankrun._testing.tracker import START_TIME, OrderTracker

DONE = p.OrderDone(0)
WATCH = repr(p.WatchWaits())


class Scene:
    """Stands for the job. It keeps messages as text, since named tuples compare by their fields alone."""

    def __init__(self, size=2, *, begun=True, **keywords):
        self.told, self.limits, self.stopped = [], [], False
        self.result = OrderResult(size, 60, begun=begun)
        self.tracker = OrderTracker(self, self.result, 0, **keywords)

    def tell(self, body):
        self.told.append(repr(body))

    def limit(self, seconds):
        self.limits.append(seconds)

    def stop(self):
        self.stopped = True

    def hear(self, rank, *bodies, payload=b"", now=1):
        for body in bodies:
            self.tracker.hear(RankEvent(rank, 0, body, payload), now)
        return self

    def is_accident(self, status, *causes):
        report = SimpleNamespace(status=status, causes=causes)
        return self.tracker.accident(Outcome(report, "", b"")) is not None


def call(kind):
    return p.StepDone(p.CALL, p.CALL, kind)


def test_the_clock_starts_when_all_ranks_have_begun():
    scene = Scene(begun=False).hear(0, p.Begun(), now=3)
    assert scene.limits == [START_TIME] and not scene.result.begun
    scene.hear(1, p.Begun(), now=7)
    assert scene.limits == [START_TIME, 60] and scene.result.begun and scene.result.start_up == 7
    assert scene.hear(0, p.SetLimit(9)).limits[-1] == scene.result.limit == 9


def test_a_pass_needs_no_answer_and_its_teardown_comes_with_the_end():
    scene = Scene().hear(0, call(p.PASSED)).hear(1, call(p.PASSED), DONE)
    assert not scene.tracker.is_over
    scene.hear(0, DONE, payload=b"report")
    assert scene.tracker.is_over and (scene.told, scene.limits) == ([], [60])
    assert [(step.rank, step.payload) for step in scene.result.steps.of(p.TEARDOWN)] == [(0, b"report")]


def test_ranks_that_all_come_to_a_failure_are_told_so():
    scene = Scene().hear(1, call(p.FAILED))
    assert scene.told == []
    assert scene.hear(0, call(p.PASSED)).told == [repr(p.PointSettled(p.CALL, all_came=True))]


def test_a_failure_shortens_the_limit_and_then_a_time_out_is_no_accident():
    assert Scene().is_accident("timeout")
    scene = Scene().hear(1, call(p.FAILED)).hear(0, p.Raising(), p.SetLimit(30))
    assert scene.limits == [60, PEER_TIME, TEARDOWN_TIME]
    assert not scene.is_accident("timeout") and scene.is_accident("failed")


def test_a_debugger_is_not_hurried():
    assert Scene(debug=True).hear(1, call(p.FAILED)).limits == [60]


def test_a_skip_that_explains_a_lost_connection_gives_the_rest_of_the_time_back():
    scene = Scene(3).hear(0, call(p.LOST)).hear(1, call(p.SKIPPED), now=4)
    assert scene.limits == [60, CULPRIT_TIME, 56]


def test_the_caller_may_know_that_a_failure_was_expected():
    scene = Scene(is_expected=lambda payload: payload == b"known").hear(1, call(p.FAILED), payload=b"known")
    assert scene.result.steps.body()[0].kind == p.EXPECTED and scene.limits == [60]


def test_ranks_are_asked_to_watch_once_a_peer_is_out():
    assert Scene().hear(0, p.Disconnecting()).hear(1, p.Disconnecting()).told == [WATCH]
    assert Scene(begun=False).hear(0, p.Disconnecting()).hear(1, p.Begun()).told == [WATCH, WATCH]
    assert Scene().hear(0, p.BetweenOrders()).told == []
    assert Scene().hear(0, DONE, p.BetweenOrders()).told == [WATCH]


def test_a_rank_awaits_its_peers_at_a_subtest_only_while_they_move():
    scene = Scene().hear(0, p.StepDone(p.SUBTEST, "1", p.SKIPPED), p.AwaitingPeers("1"))
    assert scene.hear(1, p.WaitingFor(p.NOTHING)).told == [WATCH]
    assert scene.hear(1, p.WaitingFor(p.COLLECTIVE)).told[1:] == [repr(p.PointSettled("1", all_came=False))]


@pytest.mark.parametrize(
    ("kind", "wait", "stopped", "told"),
    [
        (p.PASSED, p.NEW_GROUP, True, []),
        (p.SKIPPED, p.STORE, True, []),
        (p.PASSED, p.STORE, False, []),
        (p.PASSED, p.COLLECTIVE, False, [repr(p.Disconnect([0]))]),
        (p.SKIPPED, p.DEVICE, False, []),
        (p.SKIPPED, p.NOTHING, False, []),
    ],
)
def test_a_wait_for_a_rank_that_is_done(kind, wait, stopped, told):
    scene = Scene().hear(0, call(kind)).hear(1, p.WaitingFor(wait))
    assert not scene.stopped and scene.told == []
    scene.hear(0, DONE).hear(1, p.WaitingFor(wait))
    assert (scene.stopped, scene.tracker.is_over, scene.told) == (stopped, stopped, told)
    assert scene.is_accident("interrupted") != stopped


def test_a_time_out_is_no_accident_if_the_rest_only_waited_for_a_rank_that_skipped():
    scene = Scene().hear(0, call(p.SKIPPED), DONE).hear(1, p.WaitingFor(p.DEVICE))
    assert not scene.hear(1, p.WaitingFor(p.NOTHING), now=61).is_accident("timeout")
    assert scene.hear(1, p.WaitingFor(p.NOTHING), now=59).is_accident("timeout")


def test_a_rank_that_skipped_may_leave_early():
    scene = Scene().hear(0, call(p.SKIPPED), DONE)
    blamed = [SimpleNamespace(kind="left_early", ranks=[rank]) for rank in (0, 1)]
    assert [scene.is_accident("failed", cause) for cause in blamed] == [False, True]
    unanswered = SimpleNamespace(kind="mismatch", ranks=[1])
    assert scene.is_accident("failed", unanswered) and not scene.is_accident("failed", unanswered, blamed[0])


@pytest.mark.parametrize(
    "refusal", [p.CannotRun("why", True), p.CollectionDiffers(1, [], [], None), p.ExitPytest("why", 3)]
)
def test_a_refusal_stops_the_job(refusal):
    scene = Scene(begun=False).hear(1, refusal)
    assert scene.stopped and scene.tracker.is_over and scene.result.refusal is refusal
    assert not scene.is_accident("interrupted")
