"""Runs this node's ranks at the word of the coordinating rankrun, and reports their fate to it.

    while                        it waits for                     and ends the job here
    it is not admitted           the coordinator's port           at the limit, or if it is refused
    it has no members            an Assign, or the last Over      at that Over, a signal or the time-out
    it has members               its agent's Closed               never: it stops the ranks first

The coordinator's loss ends the job in any of these, but an unadmitted relay only dials again.
"""

import json
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rankrun._base.version import __version__
from rankrun._driver import evidence, wording
from rankrun._driver.agent_node import AgentNode
from rankrun._driver.context import JobContext
from rankrun._driver.evidence import Blame, RankState
from rankrun._driver.gathering import LaunchedNodes, MembershipTimer, MissingNode
from rankrun._driver.join import vetting
from rankrun._driver.join.dialler import Dialler
from rankrun._driver.link import Link, Lost
from rankrun._driver.membership import Membership, Order
from rankrun._driver.node import Members, Node, Terms
from rankrun._driver.observing import AttemptEnded, Stopping
from rankrun._driver.outage import own_outage
from rankrun._driver.signals import USER_SIGNALS
from rankrun._driver.spec import Outcome
from rankrun._driver.verdict import Ending
from rankrun._environ import network
from rankrun._model.report import FORMAT, Cause, RankReport, Report, report_from
from rankrun._wire import joining
from rankrun._wire import messages as m
from rankrun._wire.codec import DOWN, route_of
from rankrun._wire.presence import Hello

_LONGEST_REPORT = 1 << 30  # several times that of a million ranks


class Relay:
    """The Runner of a joined node. It has no verdict: what may cross, it passes on in both directions."""

    decides = False

    def __init__(self, context: JobContext, done: Callable[[Outcome], object], hosts: Sequence[str]) -> None:
        assert context.plan.rendezvous
        self.members: Members | None = None
        self._context, self._done, self._rendezvous = context, done, context.plan.rendezvous
        self._where = f"{self._rendezvous.host}:{self._rendezvous.port}"
        self._launched = LaunchedNodes(context)
        self._dialler = Dialler(context.loop, hosts, self._rendezvous.port, self._knock)
        self._coordinator = Link(context.loop, self._rendezvous.host or "", 0)
        admission = Membership(1, 1, awaited=[0], needed=[0], limit=context.plan.join_limit, now=0)
        actions = {Order.GIVE_UP: self._give_up, Order.REMIND: self._remind}
        self._admission = MembershipTimer(context.clock, admission, actions)
        self._assigned: joining.Assign | None = None  # until that attempt's Over
        self._unprepared = False  # its agent knows nothing of that attempt yet
        self._reports: list[RankReport] = []  # of this node's ranks, once they have ended
        self._retired: dict[int, list[int]] = {}  # this node's ranks in each earlier attempt
        self._report_text = ""
        self._exceptions: dict[int, bytes] = {}
        self._clock_held = False  # while another node's rankrun is suspended
        self._own_ending: Ending | None = None  # stands if the coordinator's word does not come

    @property
    def troubled(self) -> bool:
        return not self.members or bool(self._own_ending)

    def start(self) -> None:
        self._launched.gather_agents(lambda _: None, lambda _: None)  # the agent boots while the others come
        self._dialler.dial()
        self._admission.update()

    def signal(self, number: int) -> None:
        if self._context.observers.take_signal(number):
            return
        if number not in USER_SIGNALS:
            self.interrupt(number)
        elif self.members:
            self._coordinator.send(m.Signal(number))  # which passes it to the ranks of every node

    def interrupt(self, number: int, grace: float | None = None) -> None:
        self._coordinator.send(m.Signalled(number))
        passed = signal.SIGTERM if number == signal.SIGPIPE else number
        grace = self._context.options.grace_after_signal if grace is None else grace
        self._withdraw(Ending("interrupted", 128 + number, []), m.Stop(passed, grace, passed == number))

    def kill(self) -> None:
        self.interrupt(signal.SIGINT, 0)

    def expire(self) -> None:
        if self.members:
            self._coordinator.send(m.Expired())
        else:
            why = f"had not been taken in at {self._where}"
            self._withdraw(Ending("timeout", 124, [Blame(_own_cause("start", why), why)]))

    def freeze(self, frozen: bool) -> None:
        """The coordinator stops all other ranks too, and is the one that lets them go on."""
        if self.members:
            if frozen:
                self.members.send(m.Signal(signal.SIGSTOP))
            self._coordinator.send(m.Signal(signal.SIGSTOP if frozen else signal.SIGCONT))
        (self._coordinator.suspend if frozen else self._coordinator.resume)()

    def report(self, message: m.Message) -> None:
        if route_of(message).crosses:
            self._coordinator.send(message)

    def conclude(self, status: str, blames: list[Blame]) -> None:
        raise RuntimeError("only the coordinating node can conclude an attempt: see JobView.decides")

    # From the coordinator

    def _knock(self, sock: socket.socket) -> None:
        candidate = vetting.candidate_of(self._context, sock)
        link = self._coordinator = vetting.link_over(sock, self._context, self._coordinator.host, DOWN)
        link.listener = self._ordered
        link.send(candidate)

    def _ordered(self, link: Link, message: m.Message, payload: bytes) -> None:
        match message:
            case Lost(why):
                self._coordinator_lost(why)
            case joining.Admitted(refusal, late):
                self._admitted(refusal, late)
            case joining.Assign() if not self.members:
                self._assigned, self._unprepared = message, True
                self._launched.cancel()
                self._launched.gather_agents(partial(self._prepare, message), self._no_agent)
            case joining.Go(world):
                for node in self.members.nodes if self.members else ():
                    node.start(world)
            case joining.Failing(text):
                self._context.console.note(text)
            case joining.ReportPart(text) if len(self._report_text) < _LONGEST_REPORT:
                self._report_text += text
            case joining.Over():
                self._over(message)
            case joining.Assign() | joining.ReportPart():
                link.lose(f"it sent {type(message).__name__} out of turn.")
            case _ if self.members:
                if isinstance(message, m.Signal) and message.signal in (signal.SIGSTOP, signal.SIGCONT):
                    self._hold_clock(message.signal == signal.SIGSTOP)
                self.members.send(message)
            case m.Stop() if self._unprepared:
                self._unprepared = False
                self._launched.cancel()
                link.send(m.Closed([]))

    def _coordinator_lost(self, why: str) -> None:
        link = self._coordinator
        if not link.hello:
            return self._dialler.dial()
        lost = Cause([], link.host, f"{why} It was coordinating the job.", "", "node_lost")
        if outage := own_outage(link, [link]):
            lost = _own_cause("node_lost", outage)
        self._withdraw(Ending("error", 125, [Blame(lost)]))

    def _admitted(self, refusal: str, late: bool) -> None:
        self._admission.cancel()
        if refusal:
            return self._cannot_start(f"the node at {self._where} turned this one away: {refusal}")
        self._coordinator.greeted(Hello(__version__, self._coordinator.host, ""))
        if late:
            self._context.note("the job is running. This node stands by for its next restart.")

    def _prepare(self, assigned: joining.Assign, nodes: list[AgentNode]) -> None:
        [node] = nodes
        if len(assigned.ranks) != len(node.spec.ranks):
            return self._coordinator.lose("it gave this node another number of ranks than it has.")
        ranks = [rank._replace(host=node.spec.host, gpus=()) for rank in assigned.ranks]
        node.spec = node.spec._replace(ranks=[rank.rank for rank in ranks])
        node.interface = network.interface_for(assigned.address)
        self.members, self._unprepared = Members(nodes, map(RankState, ranks)), False
        restarts = self._context.options.max_restarts > 0
        terms = Terms(assigned.attempt, ranks, 1, 0, assigned.hash_seed, restarts)
        self._context.begin_attempt(self.members, terms, self._heard)

    def _no_agent(self, missing: list[MissingNode]) -> None:
        self._coordinator.send(m.Refused(missing[0].why))

    def _hold_clock(self, held: bool) -> None:
        if held != self._clock_held:
            self._clock_held = held
            (self._context.clock.pause if held else self._context.clock.resume)()

    def _over(self, over: joining.Over) -> None:
        text, self._report_text = self._report_text, ""
        try:
            report = report_from(json.loads(text))
        except (ValueError, TypeError, KeyError, RecursionError):
            return self._coordinator.lose("it sent a report that cannot be read.")
        own = [rank.rank for rank in self._reports]
        if self.members:
            self._coordinator.lose("it ended the job while this node's ranks still ran.")
        elif over.last:
            attempts = [
                replace(one, ranks=self._with_logs(one.ranks, self._retired.get(number, []), number))
                for number, one in enumerate(report.attempts)
            ]
            report = replace(report, ranks=self._with_logs(report.ranks, own, None), attempts=attempts)
            first = report.causes[0].ranks if report.causes else []
            exception = next((pickled for rank, pickled in self._exceptions.items() if rank in first), b"")
            if not own:
                self._context.note("the job has ended without needing this node")
            self._finish(Outcome(report, over.text, exception, list(map(Blame, report.causes))))
        elif self._own_ending:
            self._withdraw(self._own_ending)
        else:
            if self._assigned:
                self._retired[self._assigned.attempt] = own
                self._context.retire_attempt(self._assigned.attempt, own)
            self._assigned, self._reports, self._exceptions = None, [], {}
            self._context.console.note(over.text + "\n")

    def _with_logs(self, ranks: list[RankReport], own: list[int], attempt: int | None) -> list[RankReport]:
        """The coordinator's paths mean nothing here."""
        paths = {rank: self._context.logs.path(rank, attempt) for rank in own}
        return [replace(rank, log=paths.get(rank.rank)) for rank in ranks]

    # From this node's agent

    def _heard(self, node: Node, message: m.Message, payload: bytes) -> None:
        assert self.members
        match message:
            case m.Signalled(number):
                self.signal(number)
            case m.Closed():
                self._left(self.members, message._replace(left=None))  # this node has told of its own
            case Lost(why):
                self._left(self.members, joining.Dropped(why))
            case _:
                self._keep_track(self.members, message, payload)
                self.report(message)
                self._context.observers.publish(message)

    def _keep_track(self, members: Members, message: m.Message, payload: bytes) -> None:
        """Notes the ranks' fates as a verdict would, for the observers and for a report of its own."""
        now = self._context.clock.now()
        match message:
            case m.Started(rank, pid):
                members.ranks[rank].pid, members.ranks[rank].started = pid, now
            case m.Done(rank, code):
                members.ranks[rank].finished = code == 0
            case m.Exited(rank, code):
                state = members.ranks[rank]
                state.exited, state.ended, state.finished = message, now, code == 0
            case m.Failed(rank):
                members.ranks[rank].failure = evidence.reported(message)
                if payload and not self._exceptions and not message.symptom:
                    self._exceptions[rank] = payload

    def _left(self, members: Members, last_word: m.Message) -> None:
        self._coordinator.send(last_word)
        members.open.clear()
        self._context.observers.publish(AttemptEnded())
        self.members, self._reports = None, members.reports()
        self._hold_clock(False)
        if self._own_ending and self._coordinator.lost:
            self._withdraw(self._own_ending)

    # For reasons that arose here

    def _withdraw(self, ending: Ending, stop: m.Stop | None = None) -> None:
        """Stops this node's ranks, or ends the job here if there are none."""
        ending = self._own_ending = self._own_ending or ending
        if self.members:
            stop = stop or m.Stop(signal.SIGTERM, self._context.options.grace_after_failure)
            self._context.observers.publish(Stopping(stop.signal))
            return self.members.send(stop)
        text = wording.failure_text(ending, [], self._context.clock.now(), "")
        report = Report(FORMAT, ending.status, ending.exit_code, ending.causes, self._reports, [])
        self._finish(Outcome(report, text, b"", ending.blames))

    def _finish(self, outcome: Outcome) -> None:
        self._dialler.cancel()
        self._launched.cancel()
        self._admission.cancel()
        self._coordinator.close()
        self._done(outcome)

    def _cannot_start(self, why: str) -> None:
        self._withdraw(Ending("error", 125, [Blame(_own_cause("start", why))]))

    def _advice(self) -> tuple[str, bool]:
        from rankrun._driver.join.advice import why_nobody_comes

        return why_nobody_comes(self._context.plan, self._context.environ, is_alone=True)

    def _give_up(self) -> None:
        cure = self._advice()[0] or "Start rankrun there, and check the address and any firewall."
        self._cannot_start(
            f"the coordinating node was not at {self._where} within {self._context.plan.join_limit:g} s: "
            f"{self._dialler.problem}. {cure}"
        )

    def _remind(self) -> None:
        waited, problem = self._admission.waited, self._dialler.problem
        advice, is_certain = self._advice()
        if is_certain:
            return self._cannot_start(f"it cannot find the other nodes. {advice}")
        note = f"waiting for the node at {self._where}, after {waited:.0f} s: {problem}"
        self._context.note(note + (advice and f". {advice}"))


def _own_cause(kind: str, message: str) -> Cause:
    return Cause([], os.uname().nodename, message, "", kind)
