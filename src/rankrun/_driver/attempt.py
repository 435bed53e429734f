"""One attempt at a job: starts its ranks, tells the verdict what happens, and carries out its orders."""

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from rankrun._driver import wording
from rankrun._driver.context import JobContext
from rankrun._driver.evidence import Blame
from rankrun._driver.gathering import Gathered
from rankrun._driver.imports import ImportTally
from rankrun._driver.link import Lost
from rankrun._driver.node import Members, Node, Terms
from rankrun._driver.observing import AttemptEnded, Reviewer, Stopping
from rankrun._driver.orders import hash_seed_of
from rankrun._driver.outage import own_outage
from rankrun._driver.signals import USER_SIGNALS, SignalFanOut
from rankrun._driver.verdict import Ending, Verdict
from rankrun._driver.winddown import WindDown
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.ranks import World, rank_specs_of
from rankrun._model.report import RankReport, WarmStart
from rankrun._plan.cold import why_cold
from rankrun._wire import messages as m
from rankrun._wire.loop import Timer

_CLOSE_TIME = 15.0  # after the grace; longer than an agent goes on killing
_TELL_AFTER = 1.0  # ranks that end sooner need only the final report
_ASK_AGAIN = 0.05
_KEPT_EXCEPTIONS = 8  # the cause is among the first


class AttemptResult(NamedTuple):
    ending: Ending
    ranks: list[RankReport]
    aftermath: str = ""  # what became of the ranks that are not to blame
    exception: bytes = b""
    start: WarmStart | None = None


class Attempt:
    def __init__(
        self,
        context: JobContext,
        gathered: Gathered,
        number: int,
        on_signal: Callable[[int, Node], object],
        done: Callable[[AttemptResult], object],
    ) -> None:
        self._context, self._options, self._clock = context, context.options, context.clock
        self._gathered, self._number, self._on_signal, self._done = gathered, number, on_signal, done
        self._again = number < context.options.max_restarts
        self._rank_specs = rank_specs_of([node.spec for node in gathered.nodes])
        self._verdict = Verdict(
            self._rank_specs,
            grace=self._options.grace_after_failure,
            gather=0.01 if self._again else 0.5,
            look_time=self._options.node_timeout + 3,
            must_return=context.spec.must_return,
            outlives_ranks=context.spec.outlives_ranks,
            keeps_leftovers=self._options.leftovers == "keep",
        )
        self.members = Members(gathered.nodes, self._verdict.ranks)
        self.signals = SignalFanOut(self.members, self._clock)
        self._ports: dict[Node, list[int]] = {}  # of the nodes that are ready
        self._exceptions: dict[int, bytes] = {}
        self._imports = ImportTally(context.spec.why_cold or why_cold(context.spec.program, context.options))
        self._wind_down: WindDown | None = None
        self._held: m.Stop | None = None  # while the observers review the ending
        self._reviewers: list[Reviewer] = []
        self._reviewing = 0  # how many are not ready
        # For the report: who lived when the first Stop was sent, who still ran then, and who was cleaning up.
        self._signalled: list[int] | None = None
        self._stopped: list[int] = []
        self._cut: set[int] = set()
        self._began = self._clock.now()
        self._close_timer: Timer | None = None
        self._alarm = float("inf")
        self._outage = ""
        self._over = False

    def start(self) -> None:
        nodes, port = self._gathered.nodes, self._gathered.master_port
        seed = hash_seed_of(self._context, nodes[0].link)
        terms = Terms(self._number, self._rank_specs, len(nodes), port, seed, self._again)
        self._context.begin_attempt(self.members, terms, self._heard)

    @property
    def troubled(self) -> bool:
        return self._verdict.troubled

    def conclude(self, status: str, blames: list[Blame]) -> None:
        self._verdict.conclude(status, blames)
        self._act()

    def interrupt(self, number: int, grace: float | None = None) -> None:
        grace = self._options.grace_after_signal if grace is None else grace
        self._end_review()
        self._verdict.interrupt(number, grace)
        self._act()
        if self._wind_down:
            self._stop(m.Stop(signal.SIGTERM, grace, passed_on=number == signal.SIGTERM))

    def kill(self) -> None:
        self._verdict.interrupt(signal.SIGINT, 0)
        self._verdict.kill()
        self._act()

    def expire(self) -> None:
        self._end_review()
        self._verdict.expire(self._clock.now())
        self._act()
        if self._wind_down:
            self._stop(m.Stop(signal.SIGTERM, self._options.grace_after_failure))

    def _heard(self, node: Node, message: m.Message, payload: bytes) -> None:
        if node not in self.members.open:
            return
        if isinstance(message, m.Imported):  # it says nothing of a rank's fate
            self._imports.add(message)
            return self._context.lost_import.consider(message, self._context.note)
        now = self._clock.now()
        if self._wind_down:
            self._wind_down.hear(message, now)
        match message:
            case m.Ready(ports):
                self._ready(node, ports)
            case m.Refused(why):
                self._verdict.lose(node.spec.ranks, "start", why, now)
            case m.Signal(signal.SIGSTOP | signal.SIGCONT as number):
                self.signals.freeze(node, number == signal.SIGSTOP)
            case m.Signal(number) if number in USER_SIGNALS:
                self._on_signal(number, node)
            case m.Signalled(number):
                self._on_signal(number, node)
            case m.Expired():
                self._verdict.expire(now)
            case m.Closed():
                self._leave(node, "it ended its ranks unasked.")
            case Lost(why):
                self._leave(node, why)
            case _:
                is_cause = isinstance(message, m.Failed) and not message.symptom
                if is_cause and len(self._exceptions) < _KEPT_EXCEPTIONS:
                    self._exceptions[message[0]] = payload
                self._verdict.hear(message, now)
        self._context.observers.publish(message)
        self._act()

    def _ready(self, node: Node, ports: list[int]) -> None:
        if node in self._ports:
            return
        self._ports[node] = ports
        if len(self._ports) == len(self.members.nodes) and not self._verdict.troubled:
            world = self._world()
            for one in self.members.nodes:
                one.start(world)

    def _world(self) -> World:
        endpoints: dict[int, str] = {}
        if FRAMEWORKS[self._options.framework].port_for_each_rank:
            for node, ports in self._ports.items():
                pairs = zip(node.spec.ranks, ports[-len(node.spec.ranks) :], strict=False)
                endpoints |= {rank: f"{node.address}:{port}" for rank, port in pairs}
        return World(
            run_id=self._context.plan.name or self._context.run_id,
            attempt=self._number,
            max_restarts=self._options.max_restarts,
            size=len(self._rank_specs),
            node_count=len({node.spec.node_rank for node in self.members.nodes}),
            master_addr=self._gathered.master_addr,
            master_port=self._ports[self.members.node_of[0]][0],
            endpoints=[endpoint for _, endpoint in sorted(endpoints.items())],
        )

    def _leave(self, node: Node, why: str) -> None:
        self.members.open.remove(node)
        self.signals.freeze(node, False)
        if node.link.lost and not self._outage and not self._verdict.ending:
            self._outage = own_outage(node.link, [one.link for one in self.members.nodes])
        machine, now = os.uname().nodename if self._outage else "", self._clock.now()
        self._verdict.lose(node.spec.ranks, "node_lost", self._outage or why, now, machine)
        if self._wind_down:
            self._wind_down.forget(node.spec.ranks, now)

    def _tick(self) -> None:
        self._alarm = float("inf")
        self._act()

    def _act(self) -> None:
        if self._over:  # an observer has ended it while a message was being dealt with
            return
        verdict, now = self._verdict, self._clock.now()
        # Not left to the alarm alone: news from thousands of ranks at once keeps the loop from its timers.
        verdict.tick(now, early=not self.members.open)
        while verdict.orders:
            order = verdict.orders.pop(0)
            if not isinstance(order, m.Stop):
                self.members.send(order)
            elif self._held or self._wind_down or self._signalled is not None:
                self._end_review()
                self._stop(order)
            else:
                self._review(order)
        if not (self._reviewing and self.members.open):
            self._end_review()
        if wind_down := self._wind_down:
            wind_down.tick(now)
            while wind_down.orders:
                self.members.send(wind_down.orders.pop(0))
            if wind_down.over and not self._context.spec.may_stop():
                wind_down.deadline = now + _ASK_AGAIN
            elif wind_down.over:
                self._cut, overdue = wind_down.unwinding, sorted(wind_down.exiting)
                self._stop(m.Stop(signal.SIGTERM, self._options.grace_after_failure, overdue=overdue))
        deadline = self._wind_down.deadline if self._wind_down else verdict.deadline
        if deadline != self._alarm:
            self._alarm = deadline
            self._clock.set_alarm(self._tick, deadline)
        if not self.members.open and verdict.ending:
            self._finish(verdict.ending)

    def _review(self, order: m.Stop) -> None:
        ending = self._verdict.ending
        assert ending
        # What ends a job from within, as the debugger's quit does, relies on the ranks being stopped at once.
        is_reviewed = bool(ending.blames) or order.passed_on
        self._reviewers = reviewers = self._context.observers.reviewers if is_reviewed else []
        self._held, self._reviewing = order, len(reviewers) + 1

        def ready() -> None:
            self._reviewing -= 1
            if self._held and not self._reviewing:
                self._act()

        for reviewer in reviewers:
            reviewer.prepare(ending, ready)
        self._reviewing -= 1

    def _end_review(self) -> None:
        """Winds down after a failure, which gives peers an error to act on. Any other end stops at once."""
        (order, self._held), ending, now = (self._held, None), self._verdict.ending, self._clock.now()
        if not (order and ending):
            return
        winds_down = ending.status in ("failed", "error") and ending.blames[0].cause.kind != "start"
        for reviewer in self._reviewers:
            ending = self._verdict.ending = reviewer.revise(ending)
        if ending.blames:
            self._clock.set_alarm(self._tell_cause, now + _TELL_AFTER)
        if winds_down:
            self._wind_down = WindDown(self._verdict.ranks, order.grace, now)
        else:
            self._stop(order)

    def _stop(self, order: m.Stop) -> None:
        self._wind_down = None
        if self._signalled is None:
            self._signalled = self._living()
            self._stopped = [rank for rank in self._signalled if not self.members.ranks[rank].finished]
            self._context.observers.publish(Stopping(order.signal))
        if self._close_timer:
            self._close_timer.cancel()
        # After success a node may wait for leftovers, for a time that a joined one has not told.
        seconds = max(order.grace, self._options.grace_after_failure, 30) if order.succeeded else order.grace
        self._close_timer = self._context.loop.later(seconds + _CLOSE_TIME, self._abandon)
        self.members.send(order._replace(succeeded=False) if self._context.observers.cut_short_by else order)

    def _living(self) -> list[int]:
        return [rank for rank, state in self.members.ranks.items() if state.pid and state.ended is None]

    def _tell_cause(self) -> None:
        """Prints the cause ahead of the report, so that waiting for ranks to save hides nothing."""
        ending, spec = self._verdict.ending, self._context.spec
        assert ending
        closing = wording.waiting_for(self._living(), self._options.grace_after_failure)
        if self._wind_down and self._wind_down.over:  # so `may_stop` is all that holds the signal back
            closing = "The other ranks run on, for as long as their caller lets them."
        subject = f"attempt {self._number + 1}" if self._again else "job"
        seconds = self._clock.now() - (self._began if self._again else 0)
        text = wording.failure_text(ending, self.members.reports(), seconds, closing, subject) + "\n"
        if spec.prints_failure or not spec.output.captures:
            self._context.console.note(text)
        for node in self.members.open:
            node.announce(text)

    def _abandon(self) -> None:
        for node in list(self.members.open):
            self._context.note(f"{node.link.host} has not confirmed that its ranks are gone")
            node.link.lose("it stopped answering.")

    def _finish(self, ending: Ending) -> None:
        self._over, self._wind_down = True, None
        for alarm in (self._tick, self._tell_cause):
            self._clock.set_alarm(alarm, None)
        if self._close_timer:
            self._close_timer.cancel()
        self.signals.close()
        self._context.observers.publish(AttemptEnded())
        verdict, ranks = self._verdict, self.members.reports()
        if ending.status == "ok" and (number := self._context.observers.cut_short_by):
            ending = Ending("interrupted", 128 + number, [])
        killed = [rank for rank in self._signalled or () if ranks[rank].signal == signal.SIGKILL]
        cut = [rank for rank in self._cut if ranks[rank].signal == signal.SIGTERM]
        aftermath = wording.aftermath(ending, verdict.followers, self._stopped, killed, cut, verdict.late)
        raisers = [rank for cause in ending.causes[:1] if cause.kind == "exception" for rank in cause.ranks]
        exception = next(filter(None, map(self._exceptions.get, raisers)), b"")
        for reviewer in self._context.observers.reviewers:
            ending = reviewer.settle(ending)
        self._done(AttemptResult(ending, ranks, aftermath, exception, self._imports.summary()))
