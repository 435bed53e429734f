"""A rank's state machine, on a link that leads nowhere."""

import signal
from queue import Empty

import pytest

from rankrun._testing import protocol as p
from rankrun._testing import worker as module
from rankrun._testing.worker import Stopped, Worker
from rankrun._wire.codec import decode, encode
from rankrun._wire.messages import ToRank

RUN = p.RunTest(None, 0, last=False)


class Link:
    """Stands for the AgentLink. `answers` holds what the caller says at once to a type of message."""

    rank, in_rank = 1, True

    def __init__(self):
        self.said, self.queued, self.answers = [], [], {}
        self.handlers = {ToRank: lambda told, payload: self.queued.append((told.body, payload))}

    def tell(self, *bodies):
        for body in bodies:
            self.handlers[ToRank](ToRank(encode(body).decode()), b"")

    def say(self, body, payload=b""):
        self.said.append((body, payload))
        self.tell(*self.answers.get(type(body), ()))

    def hear(self, timeout):
        if not self.queued:
            assert timeout is not None, "it would wait for ever"
            raise Empty
        body, payload = self.queued.pop(0)
        return decode(body.encode()), payload

    def take(self):
        said, self.said = self.said, []
        return " ".join(type(body).__name__ for body, _ in said)


@pytest.fixture
def link(monkeypatch):
    link = Link()
    monkeypatch.setattr(module, "_POINT_TIME", 0)
    monkeypatch.setattr(module, "_SUBTEST_POINT_TIME", 0)
    monkeypatch.setattr(module.process_groups, "in_step", lambda: True)
    return link


@pytest.fixture
def worker(link):
    return Worker(link)


def test_a_pass_takes_few_messages_and_a_later_one_fewer(link, worker):
    for expected in ("Begun StepDone StepDone OrderDone", "StepDone StepDone OrderDone"):
        link.tell(RUN)
        assert worker.next_order() == (RUN, b"")
        worker.begin()
        for phase in (p.SETUP, p.CALL, p.TEARDOWN):
            worker.report(phase, phase, p.PASSED, phase.encode())
        worker.end()
        assert link.said[-1][1] == b"teardown" and link.take() == expected


def test_an_idle_rank_says_so_once_and_answers_a_check_by_itself(link, worker):
    link.answers[p.BetweenOrders] = [p.CheckGroup(), p.TearDown(last=True)]
    assert isinstance(worker.next_order()[0], p.TearDown)
    assert link.said[-1][0].in_step and link.take() == "BetweenOrders OrderDone"


@pytest.mark.parametrize(("ranks", "said"), [([0], ""), ([0, 1], "Disconnecting")])
def test_only_the_named_ranks_disconnect(link, worker, ranks, said):
    link.tell(p.Disconnect(ranks), RUN)
    assert worker.next_order()[0] == RUN and link.take() == said


def test_a_message_from_before_the_worker_listened_is_no_order(link):
    link.tell(p.WatchWaits(), RUN)
    assert Worker(link).next_order()[0] == RUN


@pytest.mark.parametrize(
    ("all_came", "said"),
    [([True], "StepDone"), ([True, False], "StepDone"), ([False], "StepDone Disconnecting")],
)
def test_after_a_failure_it_stays_connected_only_if_all_come(link, worker, all_came, said):
    link.answers[p.StepDone] = [p.PointSettled(p.CALL, came) for came in all_came]
    worker.report(p.CALL, p.CALL, p.FAILED, b"")
    assert link.take() == said


def test_word_of_an_earlier_test_does_not_count_and_it_disconnects_once(link, worker):
    link.tell(p.PointSettled(p.CALL, True), RUN)
    worker.report(p.CALL, p.CALL, p.FAILED, b"")
    worker.report(p.TEARDOWN, p.TEARDOWN, p.FAILED, b"")
    assert link.take() == "StepDone Disconnecting StepDone"


@pytest.mark.parametrize(
    ("kind", "said"),
    [(p.SKIPPED, "AwaitingPeers"), (p.EXPECTED, "AwaitingPeers"), (p.FAILED, "Disconnecting")],
)
def test_it_awaits_slow_peers_at_a_subtest_that_is_excused(link, worker, kind, said):
    link.answers[p.AwaitingPeers] = [p.PointSettled("1", True)]
    worker.report(p.SUBTEST, "1", kind, b"")
    assert link.take() == f"StepDone {said}"


def test_a_lost_connection_is_an_echo_only_if_a_rank_is_known_to_be_out(link, worker):
    lost = RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1")
    assert not worker.raised(KeyError()) and link.take() == "Raising"
    assert not worker.raised(lost) and link.take() == "Raising Disconnecting"
    assert worker.raised(lost)


@pytest.mark.parametrize("cleaning_up", [False, True])
def test_sigterm_interrupts_a_test_but_not_its_clean_up(link, worker, monkeypatch, cleaning_up):
    seen, before = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(module, "_die", lambda: seen.append("died"))
    worker.cleaning_up = cleaning_up
    with pytest.raises(Stopped), worker.stoppable():
        signal.raise_signal(signal.SIGTERM)
        seen.append("went on")
        worker.report(p.TEARDOWN, p.TEARDOWN, p.FAILED, b"")
        worker.end()
    signal.signal(signal.SIGTERM, before)
    assert seen == ["went on"] * cleaning_up + ["died"] and link.take() == ""
