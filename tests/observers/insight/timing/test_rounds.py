"""The driver's part of the sampling, with no process: made-up profiles on a test's clock."""

import gc
import json
import random
import re
import sys

import pytest
from support.simulated_profiles import WORK, SimulatedRanks
from support.still_time import WatchedJob

from rankrun._driver.observing import AttemptBegan, AttemptEnded
from rankrun._model.timeline import Progressed
from rankrun._observers.insight.timing.driver import Timing
from rankrun._observers.insight.timing.messages import AskLoaderLine, AskProfile, LoaderLine

SLOW = WORK | {("train.py:11", "running"): 0.6}


class Job(WatchedJob):
    def __init__(self, size=4, **sampling):
        super().__init__(size)
        self.simulated, self.close_looks = SimulatedRanks(**sampling), 0
        Timing(self.view)
        self.hear(AttemptBegan(0))

    def run(self, rounds, odd=None, usual=WORK, change=lambda profile: profile):
        for _ in range(rounds):
            self.sent.clear()
            self.reported.clear()
            self.loop.step()
            [question] = self.sent
            assert isinstance(question, AskProfile)
            self.close_looks += question.closely
            work = dict.fromkeys(self.ranks, usual) | (odd or {})
            self.hear(*map(change, self.simulated.round(work, closely=question.closely)))
        return self

    @property
    def findings(self):
        return list(self.observers.findings.values())

    @property
    def found(self):
        return [(one.kind, one.ranks, one.where) for one in self.findings]

    def timeline(self):
        self.hear(AttemptEnded())
        return self.observers.files["timeline.json"]()


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_that_is_a_fifth_slower_is_named_with_its_line_once(seed):
    size = random.Random(seed).choice([2, 3, 8, 64])
    job = Job(size, seed=seed).run(15, {seed % size: SLOW})
    assert job.found == [("straggler", [seed % size], "train.py:11")] and len(job.notes) == 1


@pytest.mark.parametrize(("size", "rounds"), [(2, 2000), (3, 1000), (200, 60)])
def test_chance_alone_names_nobody_and_seldom_costs_more_samples(size, rounds):
    job = Job(size, seed=size).run(rounds)
    assert job.notes == [] and job.close_looks <= 15 + rounds / 20


def test_the_note_says_what_it_costs_and_since_when():
    job = Job(3, samples=5000).run(10).run(10, {1: WORK | {("train.py:11", "running"): 1.4}})
    [finding] = job.findings
    said = "ranks 0,2 spent 5[45]% of the time waiting for rank 1, which was at train.py:11."
    assert re.fullmatch(f"{said} That has cost 20 s of 44 s.", finding.message)
    assert finding.step == 220


def test_one_that_comes_and_goes_adds_up():
    job = Job()
    for _ in range(8):
        job.run(1, {2: WORK | {("train.py:11", "running"): 1.2}}).run(3)
    assert job.found == [("straggler", [2], "train.py:11")] and "on and off" in job.findings[0].message


def test_one_long_pause_is_no_straggler():
    assert Job().run(5).run(2, {1: WORK | {("train.py:30", "running"): 50}}).run(100).notes == []


def test_a_slow_node_is_named_as_one():
    job = Job(8)
    for rank, state in job.ranks.items():
        state.host = f"node{rank // 4}"
    throughout = {(f"train.py:{line}", "running"): 0.2 for line in range(8)}
    usual = dict.fromkeys(throughout, 0.1)
    job.run(20, dict.fromkeys(range(4, 8), throughout), usual)
    assert job.found == [("straggler", [4, 5, 6, 7], None)]
    assert "for all ranks of node1 (ranks 4-7), which were slower throughout" in job.findings[0].message


def test_a_rank_with_less_to_do_makes_no_stragglers_of_the_rest():
    assert Job(3).run(40, {0: {("train.py:10", "running"): 0.2}}).notes == []


@pytest.mark.parametrize(
    ("rank", "evaluates", "is_occasional", "is_named"),
    [(2, True, False, False), (0, False, True, False), (2, False, True, True), (0, False, False, True)],
)
def test_evaluation_is_excused_and_so_is_occasional_work_of_rank_0(rank, evaluates, is_occasional, is_named):
    job = Job().run(40, {rank: WORK | {("train.py:30", "running", evaluates, is_occasional): 1}})
    assert job.found == [("straggler", [rank], "train.py:30")] * is_named


@pytest.mark.parametrize("role", [lambda rank: str(rank), lambda rank: None], ids=["models", "stages"])
def test_ranks_with_other_work_are_not_compared(role):
    assert Job().run(40, {1: SLOW}, change=lambda one: one._replace(role=role(one.rank))).notes == []


def test_time_without_a_core_is_not_held_against_a_rank():
    job = Job().run(40, {1: SLOW}, change=lambda one: one._replace(queued=0.15 * (one.rank == 1)))
    assert job.notes == []


def test_rank_0_is_named_on_a_busy_machine_although_many_of_its_steps_are_long():
    work = WORK | {("train.py:30", "running"): 4, ("train.py:30", "running", False, True): 5}
    job = Job().run(20, {0: work}, change=lambda one: one._replace(queued=0.6 * (one.rank == 0)))
    assert job.found == [("straggler", [0], "train.py:30")]


@pytest.mark.parametrize(
    ("answer", "where"), [("data.py:5", "data.py:5"), ("", "train.py:12"), (None, "train.py:12")]
)
def test_a_slow_loader_is_told_of_with_the_line_of_its_workers_if_that_comes(answer, where):
    job = Job()
    while AskLoaderLine not in map(type, job.sent):
        assert job.simulated.step < 400
        job.run(1, {1: WORK | {("train.py:12", "loading"): 3}})
    assert job.notes == []
    job.hear(AttemptEnded() if answer is None else LoaderLine(1, answer))
    assert job.found == [("straggler", [1], where)] and "in its DataLoader at" in job.findings[0].message


@pytest.mark.parametrize(("step_seconds", "kinds"), [(0.1, ["input_bound"]), (0.001, [])])
def test_all_ranks_starve_unless_the_model_is_quicker_than_any_loader(step_seconds, kinds):
    job = Job(steps=int(2 / step_seconds), step_seconds=step_seconds)
    job.run(10, usual=WORK | {("train.py:12", "loading"): 3}).hear(LoaderLine(0, "data.py:5"))
    assert job.found == [(kind, [0, 1, 2, 3], "data.py:5") for kind in kinds]


MEMORIES = {
    "leak": (lambda step: 1e9 + 1e6 * step, True),
    "slow leak": (lambda step: 1e9 + 5e4 * step, True),
    "leak under a swing": (lambda step: 1e9 + 1e6 * step + 3e7 * (step % 60 == 0), True),
    "settles": (lambda step: 3e9 - 2e9 * 0.995**step, False),
    "jumps": (lambda step: 1e9 + 5e8 * min(step // 300, 3), False),
    "swings": (lambda step: 1e9 + 1e7 * (step % 200), False),
}


@pytest.mark.parametrize("field", ["memory", "gpu_memory"])
@pytest.mark.parametrize("name", MEMORIES)
def test_only_memory_that_grows_evenly_is_a_leak(name, field):
    amount, is_leak = MEMORIES[name]
    job = Job(2).run(300, change=lambda one: one._replace(**{field: int(amount(one.step * one.rank))}))
    assert job.found == [("memory_growth", [1], None)] * is_leak
    if name == "leak":
        assert "memory of rank 1 grows by 1 MB in each step" in job.findings[0].message


def test_other_observers_hear_of_the_progress():
    [progress] = Job(2, samples=5000).run(2).reported
    assert isinstance(progress, Progressed)
    assert progress.ranks[1] == (60, pytest.approx(0.11), pytest.approx(0.09, abs=0.02), "train.py:10")


def test_the_timeline_spans_the_attempts_and_keeps_its_sums_when_periods_merge():
    job = Job(2, samples=500).run(300, {1: SLOW})
    job.hear(AttemptEnded(), AttemptBegan(1))
    timeline = json.loads(job.run(300, {1: SLOW}).timeline())
    first, second = timeline["attempts"]
    assert first["began"] < first["ended"] <= second["began"] < second["ended"] == timeline["times"][-1]
    assert 120 <= len(timeline["times"]) <= 240 and timeline["times"] == sorted(timeline["times"])
    assert timeline["step"][0][-1] == job.simulated.step
    assert timeline["step_seconds"][0] == pytest.approx([0.132] * len(timeline["times"]))
    assert min(timeline["waiting"][0]) > max(timeline["waiting"][1])
    assert sum(line["seconds"] for line in timeline["lines"]) == pytest.approx(2 * 600 * 2.64, rel=0.001)
    assert timeline["lines"][timeline["line"][1][-1]]["where"] == "train.py:11"


@pytest.mark.slow
def test_a_job_ten_times_as_long_with_ever_new_lines_takes_no_more_memory_or_disk():
    job, sizes = Job(2, samples=10), []
    gc.collect()
    before = sys.getallocatedblocks()
    for number in range(1, 4801):
        job.run(1, {1: SLOW | {(f"made-{number}.py:1", "running"): 0.3}})
        if number in (470, 4800):
            gc.collect()
            blocks = sys.getallocatedblocks() - before
            sizes.append((blocks, len(job.observers.files["timeline.json"]())))
    short, long = sizes
    assert long[0] < 1.5 * short[0] and long[1] < 1.5 * short[1]
