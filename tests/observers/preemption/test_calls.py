"""The states of rankrun.preempted() in one rank, with a stand-in for its link. No process is started."""

import signal
import threading
from types import SimpleNamespace

import pytest

from rankrun._observers.preemption import messages as p
from rankrun._observers.preemption import rank
from rankrun._observers.preemption.rank import preempted
from rankrun._rank.link import AgentLink


@pytest.fixture
def link(monkeypatch):
    sent = []
    link = SimpleNamespace(rank=2, in_rank=True, handlers={}, sent=sent, send=sent.append)
    link.tell = lambda message: link.handlers[type(message)](message, b"")
    monkeypatch.setattr(AgentLink, "current", link)
    monkeypatch.setattr(rank, "_state", rank._Calls())
    # These two would outlast the test.
    monkeypatch.setattr(rank.os, "register_at_fork", lambda **hooks: None)
    monkeypatch.setattr(rank.atexit, "register", lambda handler: None)
    handlers = {number: signal.getsignal(number) for number in p.WARNINGS}
    rank.serve(link)
    yield link
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_only_the_first_call_says_anything(link):
    assert [preempted() for _ in range(3)] == [False] * 3
    assert link.sent == [p.Polling(2)]


@pytest.mark.parametrize("number", p.WARNINGS)
def test_a_signal_is_passed_on_once_and_decides_nothing(link, number):
    preempted()
    signal.raise_signal(number)
    assert [preempted(), preempted()] == [False, False]
    assert link.sent == [p.Polling(2), p.Warned(2, number)]


def test_the_answer_turns_true_at_the_named_call_and_stays_so(link):
    preempted()
    link.tell(p.Count())
    link.tell(p.Decision(4))
    assert [preempted() for _ in range(4)] == [False, False, True, True]
    assert link.sent == [p.Polling(2), p.Counted(2, 1), p.Heeded(2)]


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_counted_rank_cannot_run_past_the_decision(link, earlier):
    for _ in range(earlier):
        preempted()
    link.tell(p.Count())
    decision = threading.Timer(0.05, link.tell, [p.Decision(earlier + 1)])
    decision.start()
    assert preempted()
    decision.join()
    assert p.Counted(2, earlier) in link.sent


def test_after_a_halt_the_programs_own_handler_gets_one_sigterm(link):
    handled = []
    signal.signal(signal.SIGTERM, lambda number, frame: handled.append(number))
    preempted()
    link.tell(p.Halt(2))
    signal.raise_signal(signal.SIGTERM)  # the agent's
    assert handled == [signal.SIGTERM] and not preempted()
    assert link.sent == [p.Polling(2)]


def test_a_lone_process_needs_no_driver(link, monkeypatch):
    monkeypatch.setattr(AgentLink, "current", None)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert not preempted()
    signal.raise_signal(signal.SIGUSR1)
    assert preempted() and preempted()
