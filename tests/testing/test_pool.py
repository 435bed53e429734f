"""When workers are kept, torn down and replaced, with stand-ins for their jobs."""

from types import SimpleNamespace

import pytest

from rankrun._testing import pool as module
from rankrun._testing.pool import RunRequest, SuitePosition, WorkerPool
from rankrun._testing.protocol import FAILED, LOST, TEARDOWN, RunTest
from rankrun._testing.results import TEARDOWN_TIME, OrderResult
from rankrun._testing.settings import RanksSettings

REUSED = RanksSettings(2, reuse=True)
NEXT = SuitePosition("module", "class", ["file", "next"])


@pytest.fixture
def jobs(monkeypatch):
    started = []

    class Job:
        fit, killed, teardown = True, False, None

        def __init__(self, ranks, settings, spec, free_gpus):
            self.alive, self.orders, self.free_gpus = True, [], free_gpus
            started.append(self)

        def run(self, order, limit, *_):
            self.orders.append((type(order).__name__, order.following, limit))
            self.alive = not (order.last or self.killed)
            result = OrderResult(2, limit)
            if self.killed:
                cause = SimpleNamespace(kind="signal", traceback="", ranks=[0])
                result.accident = SimpleNamespace(report=SimpleNamespace(causes=[cause]))
            if self.teardown and not isinstance(order, RunTest):
                result.steps.add(0, TEARDOWN, TEARDOWN, self.teardown)
            return result

        def in_step(self, _):
            return self.alive and self.fit

        def stop(self):
            self.alive = False

        def is_waiting(self):
            return self.alive

    monkeypatch.setattr(module, "WorkerJob", Job)
    return started


@pytest.fixture
def torn_down():
    return []


@pytest.fixture
def pool(jobs, torn_down):
    return WorkerPool(lambda test, _: torn_down.append(test))


def run(pool, settings=REUSED, following=NEXT, test="test"):
    return pool.run(RunRequest(settings, 60, lambda: None, "module", following, test))


@pytest.mark.parametrize(
    ("settings", "following"), [(RanksSettings(2), NEXT), (REUSED, None), (REUSED, SuitePosition("another"))]
)
def test_workers_that_no_test_can_reuse_end_with_their_test(pool, jobs, settings, following):
    run(pool, settings, following)
    assert jobs[0].orders == [("RunTest", None, 60)] and not jobs[0].alive


def test_tests_share_workers_unless_their_settings_differ_in_more_than_the_limit(pool, jobs):
    for settings in (REUSED, REUSED._replace(n=3), REUSED._replace(timeout=5)):
        run(pool, settings)
    assert [len(job.orders) for job in jobs] == [2, 1]


def test_fixtures_end_with_their_scope_and_workers_with_their_family(pool, jobs, torn_down):
    run(pool, test="latest")
    elsewhere = SuitePosition("module", "another class", ["file", "other"])
    for following in (NEXT, elsewhere, elsewhere, SuitePosition("another"), None):
        pool.advance(following)
    assert jobs[0].orders[1:] == [("TearDown", elsewhere.key, 60), ("TearDown", None, 60)]
    assert torn_down == ["latest", "latest"] and not jobs[0].alive


def test_workers_without_fixtures_get_little_time_to_leave(jobs):
    run(pool := WorkerPool())
    pool.advance(None)
    assert jobs[0].orders[1:] == [("TearDown", None, TEARDOWN_TIME)]


@pytest.mark.parametrize(("kind", "reported"), [(LOST, []), (FAILED, ["test"])])
def test_workers_that_are_out_of_step_are_dismissed_in_a_hurry(pool, jobs, torn_down, kind, reported):
    run(pool)
    jobs[0].fit, jobs[0].teardown = False, kind
    run(pool)
    assert jobs[0].orders[2:] == [("TearDown", None, TEARDOWN_TIME)] and torn_down == reported
    run(pool)
    assert len(jobs) == 2


@pytest.mark.parametrize(("change", "orders"), [({"alive": False}, 1), ({"killed": True}, 2)])
def test_a_test_is_not_blamed_for_workers_that_were_killed_before_it(pool, jobs, change, orders):
    run(pool)
    vars(jobs[0]).update(change)
    assert run(pool).accident is None and [len(job.orders) for job in jobs] == [orders, 1]


def test_only_workers_that_may_hold_gpus_make_room(pool, jobs):
    for gpus in (0, None, 1):
        run(pool, REUSED._replace(gpus=gpus))
    jobs[-1].free_gpus()
    assert [job.alive for job in jobs] == [True, False, False]


def test_workers_without_fixtures_are_stopped_at_once_when_out_of_step(jobs):
    pool = WorkerPool()
    run(pool)
    jobs[0].fit = False
    run(pool)
    assert not jobs[0].alive and [order[0] for order in jobs[0].orders] == ["RunTest"] * 2


def test_workers_for_the_session_outlast_their_family(pool, jobs):
    session, other = RanksSettings(2, reuse="session"), SuitePosition("another", "its class", ["other", "a"])
    third = SuitePosition("a third", "its module", ["third", "b"])
    run(pool, session, other)
    run(pool, REUSED, other)
    for following in (other, third, third):
        pool.advance(following)
    pool.run(RunRequest(session, 60, lambda: None, third.family, third))
    pool.advance(None)
    orders = [("RunTest", other.key), ("TearDown", third.key), ("RunTest", third.key), ("TearDown", None)]
    assert [order[:2] for order in jobs[0].orders] == orders and len(jobs) == 2
