"""Which means a look takes, with no process."""

from itertools import count

import pytest
from support.rank_stand_in import StillRank

from rankrun._agent import spy, stack_sampler, tree
from rankrun._agent.stack_sampler import StackSampler
from rankrun._model.frame import Frame
from rankrun._wire.messages import GetStack, Stack

FRAMES = [Frame("train.py", 3, "step", "work()")]


@pytest.fixture
def rank(monkeypatch):
    monkeypatch.setattr(spy, "start", lambda *_: None)  # as where py-spy is not installed
    monkeypatch.setattr(spy, "read_memory", lambda *_: None)
    rank = StillRank()
    rank.dumped = FRAMES
    StackSampler(rank)
    return rank


def test_two_looks_at_once_share_one_question_and_one_answer(rank):
    for _ in range(2):
        rank.from_driver[GetStack](GetStack(False))
    rank.from_rank[Stack](Stack(0, "answered", FRAMES))
    rank.loop.advance(100)
    assert (rank.told, rank.reported) == ([GetStack(False)], [Stack(0, "answered", FRAMES)])


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("state", ["stopped", "busy", "silent", "foreign"])
def test_without_an_answer_only_a_forced_look_disturbs_a_python_rank(rank, monkeypatch, state, force):
    switches = count(step=50 * (state == "busy"))
    monkeypatch.setattr(stack_sampler, "_link_switches", lambda pid: next(switches))
    monkeypatch.setattr(tree, "is_stopped", lambda pid: state == "stopped")
    rank.is_python = state != "foreign"
    rank.from_driver[GetStack](GetStack(force))
    rank.loop.advance(3)
    rank.from_rank[Stack](Stack(0, "answered", []))  # too late
    dumps = force and rank.is_python
    assert (rank.reported, rank.signals) == ([Stack(0, state, FRAMES * dumps)], ["dump"] * dumps)


def test_a_dump_is_taken_as_it_is_when_the_rank_ends(rank, monkeypatch):
    monkeypatch.setattr(tree, "is_stopped", lambda pid: True)
    rank.from_driver[GetStack](GetStack(True))
    rank.on_exit[0]()
    assert rank.reported == [Stack(0, "stopped", FRAMES)]
    rank.loop.advance(3)
    assert len(rank.reported) == 1
