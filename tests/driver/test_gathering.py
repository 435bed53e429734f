"""Which of a transport's nodes an attempt gets, over stand-ins for their channels and on a test's clock."""

from types import SimpleNamespace

import pytest
from support.still_time import StillLoop

from rankrun._base.version import PYTHON, __version__
from rankrun._driver import gathering
from rankrun._driver.clock import Clock
from rankrun._driver.link import Link
from rankrun._driver.shipper import Shipper
from rankrun._model.options import Options
from rankrun._model.plan import Plan, numbered
from rankrun._model.program import Program
from rankrun._wire.messages import protocol
from rankrun._wire.presence import Hello


class Hosts:
    """Stands in for the AgentPool, which makes a new link for each host that has none alive."""

    def __init__(self, least, most):
        self.loop, self.links, self.lines, self.started, self.missing = StillLoop(), {}, {}, None, None
        nodes = numbered((host, 1, ()) for host in "abc")
        plan = Plan("ssh", "", nodes[:most], least, most, tuple(nodes[most:]))
        context = SimpleNamespace(
            plan=plan,
            spec=SimpleNamespace(program=Program("code", "", [])),
            options=Options(ship="never"),
            clock=Clock(self.loop),
            agents=self,
            note=lambda text: None,
        )
        context.shipper = Shipper()
        context.shipper.serve(context)
        gathering.LaunchedNodes(context).gather_agents(
            lambda nodes: setattr(self, "started", "".join(nodes)),
            lambda gone: setattr(self, "missing", gone),
        )

    def reach(self, via, hosts, options):
        for host in hosts:
            old = self.links.get(host)
            if not old or old.lost or (old.hello and not old.up):
                self.links[host] = Link(self.loop, host, 0)
        return [self.links[host] for host in hosts]

    def greet(self, *hosts):
        for host in hosts:
            line = self.lines[host] = SimpleNamespace(closed=False, close=lambda: None)
            line.listen = lambda on_message, on_close, line=line: vars(line).update(
                say=on_message, end=on_close
            )
            self.links[host].attach(line, lambda why: None)
            line.say(Hello(__version__, host, PYTHON, protocol=protocol()), b"")

    def hang_up(self, host):
        """Its transport has yet to say why."""
        self.lines[host].closed = True
        self.lines[host].end("")


@pytest.fixture(autouse=True)
def nodes_are_names(monkeypatch):
    monkeypatch.setattr(gathering, "AgentNode", lambda context, spec, *_: spec.host)
    monkeypatch.setattr(gathering, "Orders", lambda context: None)


def test_a_spare_is_taken_for_a_node_that_has_hung_up():
    hosts = Hosts(2, 2)
    hosts.greet("a", "c")
    hosts.hang_up("a")
    hosts.greet("b")
    assert hosts.started is None
    hosts.links["a"].lose("its agent was killed.")
    assert hosts.started == "bc"


def test_a_node_that_is_started_again_does_not_count_before_it_is_back():
    hosts = Hosts(2, 3)
    hosts.greet("a")
    for host in "bc":
        hosts.links[host].lose("it refused the connection.")
    hosts.lines["a"].closed = True  # which only the pool notices, at the retry
    hosts.loop.advance(3)
    hosts.greet("b")
    hosts.loop.advance(100)
    assert hosts.started is None
    hosts.greet("a")
    assert hosts.started == "ab"


def test_a_fixed_job_waits_for_the_reason_of_a_loss():
    hosts = Hosts(0, 3)
    hosts.greet("a", "b")
    hosts.hang_up("a")
    hosts.greet("c")
    hosts.loop.advance(1)
    hosts.links["a"].lose("its agent was killed.")
    assert (hosts.started, [(one.node.host, one.why) for one in hosts.missing]) == (
        None,
        [("a", "its agent was killed.")],
    )
