"""Which signal a sweep sends when, with a list that stands in for the node's processes."""

from signal import SIGCONT, SIGINT, SIGKILL, SIGTERM
from types import SimpleNamespace

import pytest
from support.rank_stand_in import StillRank

from rankrun._agent import tree
from rankrun._agent.sweep import Sweep
from rankrun._wire.messages import Stop


@pytest.fixture
def node(monkeypatch):
    rank = StillRank()
    child = tree.Process(rank.pid + 1, rank.pid + 1, 0, "worker")
    node = SimpleNamespace(rank=rank, loop=rank.loop, left=[child], child=child, signals=[], ends=[])
    monkeypatch.setattr(tree, "descendants", lambda spare: [] if rank.pid in spare else node.left)
    monkeypatch.setattr(tree, "send", lambda pid, *numbers: node.signals.extend(numbers))
    node.sweep = Sweep(rank.loop, SimpleNamespace(reap=lambda: None, any=True), set, [rank], node.ends.append)
    return node


def test_a_ranks_children_are_asked_once_and_only_when_it_is_gone(node):
    node.sweep.stop(Stop(SIGINT, 5))
    node.loop.advance(1)
    assert (node.rank.signals, node.signals) == ([SIGINT, "release"], [])
    node.rank.alive = False
    node.loop.advance(1)
    assert (node.signals, node.ends) == ([SIGTERM, SIGCONT], [])
    node.left = []
    node.loop.advance(100)
    assert node.ends == [[]]


def test_a_later_stop_only_brings_the_killing_forward(node):
    for grace in (50, 2, 70):
        node.sweep.stop(Stop(SIGTERM, grace))
    node.loop.advance(1.9)
    assert node.rank.signals == [SIGTERM, "release"]
    node.loop.advance(0.2)
    assert node.rank.signals[-1] == node.signals[-1] == SIGKILL


def test_what_outlives_sigkill_is_reported(node):
    node.sweep.stop(Stop(SIGTERM, 0))
    node.loop.advance(tree.KILL_TIME + 1)
    assert node.ends == [[node.child.pid]]


@pytest.mark.parametrize("stopped", [False, True])
def test_leftovers_are_let_go_unsignalled_unless_a_stop_comes(node, stopped):
    let_go, node.rank.alive = [], False
    node.sweep.wait(3, let_go.extend)
    node.loop.advance(2)
    if stopped:
        node.sweep.stop(Stop(SIGTERM, 30))
    node.loop.advance(2)
    assert (let_go, node.signals) == (([], [SIGTERM, SIGCONT]) if stopped else ([node.child], []))
