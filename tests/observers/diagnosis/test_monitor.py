"""When an agent asks its rank, and what it tells the driver, with no process."""

from itertools import count

import pytest
from support.rank_stand_in import StillRank

from rankrun._observers.diagnosis import activity, agent
from rankrun._observers.diagnosis.messages import Probe, Probed, Pulse, Stalled, Wait, Watch

BLOCKED = Probed(0, 0, [Wait("barrier", "0", [[0, 2, 1]], 1)])


@pytest.fixture
def rank(monkeypatch):
    rank, ticks = StillRank(), count(1)
    rank.runs = False
    monkeypatch.setattr(activity, "runs", lambda pid: b"%d" % next(ticks) if rank.runs else b"still")
    monkeypatch.setattr(activity, "demand", lambda pid: {})
    agent.attach(rank)
    return rank


def run(rank, seconds, probed=None, pulse=None):
    """The rank answers with these. Returns how often it was probed."""
    if Pulse not in rank.from_rank:
        rank.from_driver[Watch](Watch(stall_time=10, tick=1, interval=3, work_time=2))
    probes = 0
    for _ in range(seconds):
        rank.loop.advance(1)
        while rank.told:
            is_probe = isinstance(rank.told.pop(0), Probe)
            probes += is_probe
            answer = (probed or Probed(0)) if is_probe else (pulse or Pulse(True))
            rank.from_rank[type(answer)](answer)
    return probes


def test_a_rank_that_runs_is_never_probed_and_one_that_merely_sleeps_only_once(rank):
    rank.runs = True
    assert run(rank, 8) == 0
    rank.runs = False
    assert (run(rank, 8), rank.reported) == (1, [])


def test_a_wait_is_reported_once_and_taken_back_when_the_rank_runs(rank):
    assert run(rank, 7, BLOCKED) == 3
    rank.runs = True
    run(rank, 2)
    assert rank.reported == [BLOCKED, Probed(0)]


def test_a_stall_in_a_collective_counts_though_the_rank_prints_and_ends_when_it_advances(rank):
    rank.runs = True
    for _ in range(15):
        rank.printed += 1
        run(rank, 1, pulse=Pulse(False, "barrier"))
    run(rank, 2)
    assert rank.reported == [Stalled(0, 2, "barrier"), Stalled(0, 0)]


def test_outside_a_collective_printing_is_progress(rank):
    for _ in range(30):
        rank.printed += 1
        run(rank, 1, pulse=Pulse(False))
    assert rank.reported == []
    run(rank, 12, pulse=Pulse(False))
    assert rank.reported == [Stalled(0, 10)]


def test_a_rank_that_blocks_while_its_answer_is_on_the_way_is_probed_again(rank, monkeypatch):
    run(rank, 0)
    rank.loop.advance(1)
    assert Probe(0) in rank.told
    rank.told.clear()
    monkeypatch.setattr(activity, "runs", lambda pid: b"it had only waited for a core")
    rank.loop.advance(1)
    rank.from_rank[Probed](Probed(0))
    run(rank, 4, BLOCKED)
    assert rank.reported == [BLOCKED]
