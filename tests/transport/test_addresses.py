"""The table of AddressDiscovery, row by row, with no process and no socket."""

import pytest
from support.still_time import StillLoop

from rankrun._transport.addresses import COMPANY_TIME, AddressDiscovery
from rankrun._wire.survey import Addresses, Reach, Reached, Settle, Survey

A = Addresses("a", ["a.slow", "a.fast"], 1)
B = Addresses("b", ["b.slow", "b.fast"], 2)
C = Addresses("c", ["c.slow", "c.fast"], 3)


class Nodes:
    def __init__(self, hosts, peer=""):
        self.loop, self.warnings, self._sent = StillLoop(), [], []
        send = lambda *sent: self._sent.append(sent)  # noqa: E731
        self.discovery = AddressDiscovery(self.loop, list(hosts), peer, send, self.warnings.append)

    def after(self, action, *arguments):
        """Gives what the action causes to be sent, as pairs of node and message."""
        self._sent.clear()
        action(*arguments)
        return list(self._sent)

    def hear(self, node, message):
        return self.after(self.discovery.hear, node, message)


def test_an_agent_is_told_the_first_two_machines_without_their_users():
    nodes = Nodes(["me@a", "me@a", "b", "c"])
    assert nodes.after(nodes.discovery.add, 3) == [(3, Survey("", ["a", "b"]))]


def test_the_two_ends_of_a_probe_become_the_addresses():
    nodes = Nodes("abc")
    assert nodes.hear(0, A) == []
    assert nodes.hear(1, B) == [(1, Reach(A.addresses, A.port))]
    assert nodes.hear(1, Reached("b.fast", "a.fast")) == [
        (0, Settle("a.fast", hub=True)),
        (1, Settle("b.fast", hub=False)),
    ]
    assert nodes.hear(2, C) == [(2, Reach(["a.fast"], A.port))]
    assert nodes.hear(2, Reached("c.fast", "a.fast")) == [(2, Settle("c.fast", hub=False))]
    assert nodes.warnings == []


def test_agents_on_one_machine_need_no_probe():
    nodes = Nodes("aa")
    assert nodes.hear(1, A) == []
    assert [(node, sent.address) for node, sent in nodes.hear(0, A)] == [(1, "a.slow"), (0, "a.slow")]


def test_a_node_that_joins_a_running_job_settles_at_once():
    assert Nodes("bc", peer="a.fast").hear(0, B) == [(0, Settle("b.slow", hub=False))]


def test_a_hub_without_company_goes_ahead_and_stays_the_hub():
    nodes = Nodes("aab")
    nodes.hear(0, A)
    assert nodes.after(nodes.loop.advance, COMPANY_TIME - 0.1) == []
    assert nodes.after(nodes.loop.advance, 0.2) == [(0, Settle("a.slow", hub=True))]
    assert nodes.hear(1, A) == [(1, Settle("a.slow", hub=False))]
    assert nodes.hear(2, B) == [(2, Reach(["a.slow"], A.port))]


def test_a_hub_settles_when_the_last_other_node_is_dropped():
    nodes = Nodes("ab")
    nodes.hear(0, A)
    assert nodes.after(nodes.discovery.drop, 1) == [(0, Settle("a.slow", hub=False))]


def test_a_probe_that_reached_another_of_the_hubs_addresses_is_repeated():
    nodes = Nodes("abc")
    for node, found in enumerate((A, B, C)):
        nodes.hear(node, found)
    nodes.hear(1, Reached("b.fast", "a.fast"))
    assert nodes.hear(2, Reached("c.slow", "a.slow")) == [(2, Reach(["a.fast"], A.port))]


@pytest.mark.parametrize("outcome", [Reached("b.fast", "a.fast"), Reached("", "")])
def test_a_dropped_hub_is_replaced_and_its_probes_do_not_count(outcome):
    nodes = Nodes("aab")
    for node, found in enumerate((A, A._replace(port=9), B)):
        nodes.hear(node, found)
    assert nodes.after(nodes.discovery.drop, 0) == []
    assert nodes.hear(2, outcome) == [(2, Reach(A.addresses, 9))]
    assert nodes.warnings == []


def test_nodes_that_cannot_reach_the_hub_go_on_after_one_warning():
    nodes = Nodes("abc")
    for node, found in enumerate((A, B, C)):
        nodes.hear(node, found)
    assert nodes.hear(1, Reached("", "")) == [(1, Settle("b.slow", hub=False))]
    assert nodes.hear(2, Reached("", "")) == [(2, Settle("c.slow", False)), (0, Settle("a.slow", False))]
    [warning] = nodes.warnings
    assert warning.startswith("b cannot connect to a at a.slow, a.fast")


def test_nothing_is_sent_after_the_close():
    nodes = Nodes("ab")
    nodes.hear(0, A)
    nodes.discovery.close()
    assert nodes.after(nodes.loop.advance, COMPANY_TIME) + nodes.hear(1, B) == []
