"""A job's phases, with a runner that only records its orders. No process is started."""

from dataclasses import replace
from unittest import mock

import pytest

from rankrun._base.errors import UsageError
from rankrun._driver import lifecycle
from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.api import JobSpec, Outcome
from rankrun._driver.observing import Runner
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._model.program import Program
from rankrun._model.report import FORMAT, Report
from rankrun._wire.loop import Loop

OK = Outcome(Report(FORMAT, "ok", 0, [], [], []), "", b"")


class Scene:
    """The runner succeeds as soon as it is killed."""

    def __init__(self, monkeypatch, log_dir):
        self.loop, self.ends = Loop(), []
        self.runner = mock.Mock(spec=Runner, decides=True, members=None)
        monkeypatch.setattr(lifecycle, "_launching", self._make_runner)
        plan = Plan("local", "", numbered([("here", 1, ())]))
        spec = JobSpec(Program("code", "", []), Options(log_dir=str(log_dir)), plan, None, [])
        self.life = lifecycle.Lifecycle(self.loop, AgentPool(self.loop), spec, pytest.fail, self._end)

    def run(self):
        self.loop.later(60, self.loop.stop)
        self.loop.post(self.life.open)
        self.loop.run()
        self.loop.close()
        [end] = self.ends
        return end

    def _make_runner(self, context, done):
        self.runner.kill.side_effect = lambda: done(OK)
        return self.runner

    def _end(self, outcome):
        self.ends.append(outcome)
        self.loop.stop()


@pytest.fixture
def scene(monkeypatch, tmp_path):
    return Scene(monkeypatch, tmp_path / "logs")


def test_early_orders_follow_the_start_and_late_ones_are_dropped(scene, tmp_path):
    for order in (lambda it: it.signal(10), lambda it: it.kill(), lambda it: it.signal(12)):
        scene.life.order(order)
    assert replace(scene.run().report, job=None) == OK.report
    assert scene.runner.method_calls == [mock.call.start(), mock.call.signal(10), mock.call.kill()]
    assert (tmp_path / "logs" / "report.json").exists()


def test_a_message_waits_for_the_ranks(scene):
    scene.life.tell("body", b"payload")
    scene.life.order(lambda it: it.kill())
    scene.run()
    assert scene.life.context.untold == [("body", b"payload")]


def test_lost_output_fails_a_job_whose_ranks_succeeded(scene):
    scene.life.context.logs.losses.append("could not write a file.")
    scene.life.order(lambda it: it.kill())
    outcome = scene.run()
    assert (outcome.report.status, outcome.report.exit_code) == ("failed", 1)
    assert [cause.kind for cause in outcome.report.causes] == ["output"]
    assert "could not write a file." in outcome.text


def test_a_refused_log_folder_ends_the_job_before_it_has_a_runner(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    scene = Scene(monkeypatch, tmp_path / "file" / "logs")
    assert isinstance(scene.run(), UsageError)
    assert scene.runner.method_calls == []


def test_only_a_job_that_has_not_ended_is_abandoned(scene):
    first = RuntimeError()
    scene.life.abandon(first)
    scene.life.abandon(RuntimeError())
    scene.loop.close()
    assert scene.ends == [first]
