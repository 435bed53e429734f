"""breakpoint() calls the hook with no frame of its own between, and the user's choices stand."""

import sys

import pytest

from rankrun._observers.debugger.shims import breakpoint_hook, rank_pdb


@pytest.fixture
def stops(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(rank_pdb, "set_trace", lambda *given: seen.append(given))
    return seen


def test_a_breakpoint_stops_in_its_callers_frame_unless_turned_off(stops, monkeypatch):
    breakpoint_hook.serve("link")
    breakpoint(header="look", commands=["where"])
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    breakpoint()
    assert stops == [("link", sys._getframe(), "look", ["where"])]


def test_a_hook_that_the_user_chose_stays(stops, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "builtins.int")
    breakpoint_hook.serve("link")
    assert breakpoint("7") == 7
    monkeypatch.delenv("PYTHONBREAKPOINT")
    sys.breakpointhook = float
    breakpoint_hook.serve("link")
    assert breakpoint("0.5") == 0.5 and stops == []
