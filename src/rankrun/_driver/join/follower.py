"""A rankrun that runs its own node's ranks at the word of the coordinating one, and reports their fate."""

import json
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rankrun._base.version import __version__
from rankrun._driver import wording
from rankrun._driver.context import JobContext
from rankrun._driver.join import terms, vetting
from rankrun._driver.join.dialler import Dialler
from rankrun._driver.link import Link, Lost, deaf
from rankrun._driver.muster import FIRST_NOTE, Members, MissingNode, Muster
from rankrun._driver.outage import own_outage
from rankrun._driver.spec import Outcome
from rankrun._driver.stage import Stage
from rankrun._driver.verdict import Ending
from rankrun._environ import network
from rankrun._model.ranks import RankSpec, World
from rankrun._model.report import FORMAT, Cause, RankReport, Report, report_from
from rankrun._observers.preemption import messages as preemption
from rankrun._wire import joining
from rankrun._wire import messages as m
from rankrun._wire.channel import Channel
from rankrun._wire.presence import Hello

_FROM_COORDINATOR = (
    joining.Admitted,
    joining.Round,
    joining.Go,
    joining.Failing,
    joining.Over,
    *vetting.FOR_AGENT,
)


class Follower:
    def __init__(self, context: JobContext, done: Callable[[Outcome], object], hosts: Sequence[str]) -> None:
        assert context.plan.rendezvous
        self._context, self._done, self._rendezvous = context, done, context.plan.rendezvous
        self._where = f"{self._rendezvous.host}:{self._rendezvous.port}"
        self._muster = Muster(context)
        self._dialler = Dialler(context.loop, hosts, self._rendezvous.port, self._knock)
        self._coordinator = Link(context.loop, self._rendezvous.host or "", 0)
        self._agent: Link | None = None  # while it has an attempt
        self._stage: Stage | None = None
        self._rank_specs: list[RankSpec] = []
        self._interface = ""
        self._attempt = 0
        self._retired: dict[int, list[int]] = {}  # this node's ranks in each earlier attempt
        self._exceptions: dict[int, bytes] = {}
        self._polled = False
        self._clock_held = False  # while another node's rankrun is suspended
        self._unprepared = False  # it has been given a round, which its agent knows nothing of
        self._own_ending: Ending | None = None  # stands if the coordinator's word does not come
        self._told: list[tuple[object, bytes]] = []

    def start(self) -> None:
        clock = self._context.clock
        clock.set_alarm(self._give_up, self._context.plan.patience)
        clock.set_alarm(self._say_waiting, FIRST_NOTE)
        self._muster.gather(lambda _: None, lambda _: None)  # the agent boots while the others come
        self._dialler.dial()

    def signal(self, number: int) -> None:
        if self._agent and self._polled and number in (signal.SIGUSR1, signal.SIGTERM):
            self._coordinator.send(preemption.Warned(self._rank_specs[0].rank, number))
        elif number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.interrupt(number)
        elif self._agent:
            self._coordinator.send(m.Signal(number))  # which passes it to the ranks of every node

    def interrupt(self, number: int, grace: float | None = None) -> None:
        self._coordinator.send(m.Signalled(number))
        passed = signal.SIGTERM if number == signal.SIGPIPE else number
        stop = m.Stop(
            passed, self._context.options.grace_after_signal if grace is None else grace, passed == number
        )
        self._withdraw(Ending("interrupted", 128 + number, []), stop)

    def kill(self) -> None:
        self.interrupt(signal.SIGINT, 0)

    def expire(self) -> None:
        if self._agent:
            self._coordinator.send(joining.Expired())
        else:
            self._withdraw(
                Ending("timeout", 124, [self._cause("start", f"had not been taken in at {self._where}")])
            )

    def freeze(self, frozen: bool) -> None:
        """The coordinator stops all other ranks too, and is the one that lets them go on."""
        if self._agent:
            if frozen:
                self._agent.send(m.Signal(signal.SIGSTOP))
            self._coordinator.send(m.Signal(signal.SIGSTOP if frozen else signal.SIGCONT))
        (self._coordinator.suspend if frozen else self._coordinator.resume)()

    def tell(self, data: object, payload: bytes) -> None:
        if self._stage:
            self._stage.tell(data, payload)
        else:
            self._told.append((data, payload))

    def sync(self, done: Callable[[], object]) -> None:
        if self._stage:
            self._stage.sync(done)
        else:
            done()

    def _knock(self, sock: socket.socket) -> None:
        context, plan = self._context, self._context.plan
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        address = context.options.local_addr or network.plain(sock.getsockname()[0])
        link = self._coordinator = Link(
            context.loop, self._coordinator.host, context.options.node_timeout, foreign=True
        )
        link.attach(
            Channel(context.loop, sock.detach(), payloads=False), lambda _: link.lose("its rankrun ended.")
        )
        link.listener, link.vet = self._ordered, partial(vetting.is_sound, kinds=_FROM_COORDINATOR)
        setup = terms.setup_of(context)
        name, node_rank = self._rendezvous.name, self._rendezvous.node_rank
        link.send(
            joining.Candidate(
                __version__, name, setup, node_rank, os.uname().nodename, plan.world_size, address
            )
        )

    def _ordered(self, link: Link, message: m.Message, payload: bytes) -> None:
        if isinstance(message, Lost):
            if not link.hello:
                return self._dialler.dial()
            lost = Cause([], link.host, f"{message.why} It was coordinating the job.", "", "node_lost")
            if outage := own_outage(link, [link]):
                lost = self._cause("node_lost", outage)
            self._withdraw(Ending("error", 125, [lost]))
        elif isinstance(message, joining.Admitted):
            self._admitted(link, *message)
        elif isinstance(message, joining.Round) and not self._agent:
            self._unprepared = True
            self._muster.cancel()
            self._muster.gather(partial(self._prepare, message), self._no_agent)
        elif isinstance(message, joining.Failing):
            self._context.console.note(message.text)
        elif isinstance(message, joining.Over):
            self._over(message)
        elif isinstance(message, joining.Go) and self._stage and self._agent:
            self._attempt = message.attempt
            self._stage.start(self._agent, World(*message), self._interface, {"RANKRUN_FOLLOWING": "1"})
        elif self._agent:
            if isinstance(message, m.Signal) and message.signal in (signal.SIGSTOP, signal.SIGCONT):
                self._hold_clock(message.signal == signal.SIGSTOP)
            self._agent.send(message)
        elif isinstance(message, m.Stop) and self._unprepared:
            self._unprepared = False
            self._muster.cancel()
            link.send(m.Closed([]))

    def _hold_clock(self, held: bool) -> None:
        if held != self._clock_held:
            self._clock_held = held
            (self._context.clock.pause if held else self._context.clock.resume)()

    def _admitted(self, link: Link, refusal: str, late: bool) -> None:
        for alarm in (self._give_up, self._say_waiting):
            self._context.clock.set_alarm(alarm, None)
        if refusal:
            why = f"the node at {self._where} turned this one away: {refusal}"
            self._withdraw(Ending("error", 125, [self._cause("start", why)]))
        else:
            link.greeted(Hello(__version__, link.host, ""))
            if late:
                self._context.note("the job is running. This node stands by for its next restart.")

    def _prepare(self, round_: joining.Round, crew: Members) -> None:
        options, host = self._context.options, crew.nodes[0].host
        if not len(round_.ranks) == len(round_.local_ranks) == len(crew.nodes[0].ranks):
            return self._coordinator.lose("it gave this node another number of ranks than it has.")
        places = zip(round_.ranks, round_.local_ranks, strict=True)
        self._rank_specs = [
            RankSpec(rank, local, round_.local_size, round_.node_rank, host) for rank, local in places
        ]
        self._interface = terms.interface_for(round_.address)
        self._exceptions, self._polled, self._unprepared = {}, False, False
        self._stage = Stage(self._context, 1, restarts=options.max_restarts > 0)
        while self._told:
            self._stage.tell(*self._told.pop(0))
        self._agent = crew.links[0]
        self._agent.listener = self._reported
        self._stage.prepare(self._agent, self._rank_specs, 0, round_.hash_seed)
        self._stage.open_logs()

    def _no_agent(self, absent: list[MissingNode]) -> None:
        self._coordinator.send(m.Refused(absent[0].why))

    def _reported(self, link: Link, message: m.Message, payload: bytes) -> None:
        assert self._stage
        if self._stage.take(link, message, payload):
            return
        if isinstance(message, m.Signalled):
            return self.signal(message.signal)
        if isinstance(message, m.Failed) and payload and not self._exceptions and not message.symptom:
            self._exceptions[message.rank] = payload
        self._polled |= isinstance(message, preemption.Polling)
        if isinstance(message, Lost):
            self._coordinator.send(joining.Dropped(message.why))
        elif isinstance(message, m.Closed):
            self._coordinator.send(message._replace(left=None))  # this node has told of its own
        elif isinstance(message, vetting.FROM_FOLLOWER):
            self._coordinator.send(message)
        if isinstance(message, m.Closed | Lost):
            link.listener, self._agent = deaf, None
            self._stage.left(link)
            self._hold_clock(False)
            if self._own_ending and self._coordinator.lost:
                self._withdraw(self._own_ending)

    def _over(self, over: joining.Over) -> None:
        try:
            report = report_from(json.loads(over.report))
        except (ValueError, TypeError, KeyError, RecursionError):
            return self._coordinator.lose("it sent a report that cannot be read.")
        logs, own = self._context.logs, [rank_spec.rank for rank_spec in self._rank_specs]
        if self._agent:
            self._coordinator.lose("it ended the job while this node's ranks still ran.")
        elif over.last:
            attempts = [
                replace(one, ranks=self._with_logs(one.ranks, n)) for n, one in enumerate(report.attempts)
            ]
            report = replace(report, ranks=self._with_logs(report.ranks, None), attempts=attempts)
            first = report.causes[0].ranks if report.causes else []
            exception = next((pickled for rank, pickled in self._exceptions.items() if rank in first), b"")
            if not own:
                self._context.note("the job has ended without needing this node")
            self._finish(Outcome(report, over.text, exception))
        elif self._own_ending:
            self._withdraw(self._own_ending)
        else:
            logs.retire(self._attempt, own)
            self._retired[self._attempt] = own or self._retired.get(self._attempt, [])
            self._rank_specs = []
            self._context.console.end_attempt()
            self._context.console.note(over.text + "\n")

    def _with_logs(self, ranks: list[RankReport], attempt: int | None) -> list[RankReport]:
        """The coordinator's paths mean nothing here."""
        own = (
            {rank_spec.rank for rank_spec in self._rank_specs}
            if attempt is None
            else set(self._retired.get(attempt, ()))
        )
        path = self._context.logs.path
        return [replace(rank, log=path(rank.rank, attempt) if rank.rank in own else None) for rank in ranks]

    def _withdraw(self, ending: Ending, stop: m.Stop | None = None) -> None:
        """Stop this node's ranks, for a reason that arose here."""
        ending = self._own_ending = self._own_ending or ending
        if self._agent:
            stop = stop or m.Stop(signal.SIGTERM, self._context.options.grace_after_failure)
            for rank_spec in self._rank_specs if self._polled and stop.signal == signal.SIGTERM else ():
                self._agent.send(preemption.Halt(rank_spec.rank))
            return self._agent.send(stop)
        path = self._context.logs.path
        ranks = [
            RankReport(s.rank, s.local_rank, s.host, None, None, None, None, path(s.rank))
            for s in self._rank_specs
        ]
        text = wording.failure_text(ending, [], self._context.clock.now(), "")
        self._finish(Outcome(Report(FORMAT, *ending, ranks, []), text, b""))

    def _finish(self, outcome: Outcome) -> None:
        self._dialler.cancel()
        self._muster.cancel()
        self._coordinator.close()
        self._context.clock.set_alarm(self._give_up, None)
        self._context.clock.set_alarm(self._say_waiting, None)
        self._done(outcome)

    def _cause(self, kind: str, message: str) -> Cause:
        return Cause([], os.uname().nodename, message, "", kind)

    def _give_up(self) -> None:
        why = (
            f"the coordinating node was not at {self._where} within {self._context.plan.patience:g} s: "
            f"{self._dialler.problem}. Start rankrun there, and check the address and any firewall."
        )
        self._withdraw(Ending("error", 125, [self._cause("start", why)]))

    def _say_waiting(self) -> None:
        waited = self._context.clock.now()
        self._context.note(
            f"waiting for the node at {self._where}, after {waited:.0f} s: {self._dialler.problem}"
        )
        self._context.clock.set_alarm(self._say_waiting, 4 * waited)
