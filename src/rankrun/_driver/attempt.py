"""One attempt at a job: starts its ranks, tells the verdict what happens, and carries out its orders."""

import importlib
import os
import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol

from rankrun._driver import wording
from rankrun._driver.context import JobContext
from rankrun._driver.evidence import signal_name
from rankrun._driver.link import Link, Lost, deaf
from rankrun._driver.muster import Members
from rankrun._driver.outage import own_outage
from rankrun._driver.signals import Passing
from rankrun._driver.stage import Stage, hash_seed_of
from rankrun._driver.verdict import Ending, Verdict
from rankrun._driver.winddown import WindDown
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.ranks import World, rank_specs_of
from rankrun._model.report import Cause, RankReport
from rankrun._observers.diagnosis import messages as watch  # noqa: F401  (ranks send some of its messages unasked)
from rankrun._observers.preemption.driver import Preemption
from rankrun._wire import joining
from rankrun._wire import messages as m
from rankrun._wire.loop import Timer

# Started late, so that a short job does not pay for importing them.
WATCHERS = [
    "rankrun._observers.diagnosis.driver:Watcher",
    "rankrun._observers.inspect.driver:Server",
    "rankrun._observers.debugger.driver:Debugging",
]
_WATCH_AFTER = 0.2
_CLOSE_TIME = 15.0  # after the grace; longer than an agent goes on killing
_TELL_AFTER = 1.0  # ranks that end sooner need only the final report
_KEPT_EXCEPTIONS = 8  # the cause is among the first
_FATES = (m.Started, m.Failed, m.Done, m.Exited, m.Joining, m.Stack, m.Unwinding)


class Watcher(Protocol):
    def hear(self, message: m.Message, payload: bytes) -> object: ...

    def close(self) -> object: ...


class Result(NamedTuple):
    ending: Ending
    ranks: list[RankReport]
    aftermath: str  # what became of the ranks that are not to blame
    exception: bytes


class Attempt:
    def __init__(
        self, context: JobContext, crew: Members, number: int, done: Callable[[Result], object]
    ) -> None:
        self.loop, self.options, self.spec = context.loop, context.options, context.spec
        self.run_id, self.console, self.log_folder = context.run_id, context.console, context.logs.folder
        self.plan = context.plan._replace(nodes=crew.nodes)
        self.note, self.state_disk = context.note, context.state_disk
        self.warned_early = False
        self.on_signal: Callable[..., object] = self.interrupt
        self.passing = Passing(self)
        self.clock = context.clock
        self._context, self._crew, self._number, self._done = context, crew, number, done
        again = number < self.options.max_restarts
        self._verdict = Verdict(
            rank_specs_of(crew.nodes),
            grace=self.options.grace_after_failure,
            gather=0.01 if again else 0.5,
            look_time=self.options.node_timeout + 3,
            must_return=self.spec.must_return,
            keeps_leftovers=self.options.leftovers == "keep",
        )
        self.ranks = self._verdict.ranks
        self.stage = Stage(context, len(crew.nodes), restarts=again)
        self._nodes = dict(zip(crew.links, crew.nodes, strict=True))
        self._link_of = {rank: link for link, node in self._nodes.items() for rank in node.ranks}
        self._open = set(crew.links)
        self._ports: dict[Link, list[int]] = {}
        self._exceptions: dict[int, bytes] = {}
        self._stopped: list[int] | None = None
        self._signalled_ranks: list[int] = []  # all that lived then, failed and finished ones too
        self._wind_down: WindDown | None = None
        self._cut: set[int] = set()
        self._began = self.clock.now()
        self._close_timer: Timer | None = None
        self._alarm = float("inf")
        self._watchers: list[Watcher] | None = None
        self._preemption = Preemption(self)
        self._outage = ""

    def start(self) -> None:
        hash_seed = hash_seed_of(self._context, self._crew.links[0])
        for link, node in self._nodes.items():
            link.listener = self._heard
            rank_specs = [self.ranks[rank].rank_spec for rank in node.ranks]
            if link.foreign and link.hello:
                locally = [rank_spec.local_rank for rank_spec in rank_specs]
                link.send(
                    joining.Round(
                        node.ranks,
                        locally,
                        rank_specs[0].local_size,
                        node.node_rank,
                        link.hello.address,
                        hash_seed,
                    )
                )
            else:
                self.stage.prepare(link, rank_specs, self._crew.master_port, hash_seed)
        self._watch_timer = self.loop.later(_WATCH_AFTER, self._watch)
        self.stage.open_logs()

    @property
    def ending(self) -> bool:
        """Whether a failure or a stop is under way."""
        return self._verdict.troubled

    @property
    def preempted(self) -> bool:
        return bool(self._preemption.signal)

    @property
    def paused(self) -> bool:
        return self.clock.paused

    def pause(self) -> None:
        """Stop the job's timers and leave standard input alone, until `resume`."""
        self.clock.pause()
        if self.stage.stdin:
            self.stage.stdin.pause(True)

    def resume(self) -> None:
        self.clock.resume()
        if self.stage.stdin:
            self.stage.stdin.pause(False)

    def is_own(self, rank: int) -> bool:
        return not self._link_of[rank].foreign

    def send(self, message: m.Message, payload: bytes = b"", rank: int | None = None) -> None:
        """To every node, or to that of one rank."""
        rank = getattr(message, "rank", None) if rank is None else rank
        for link in self._open if rank is None else self._open & {self._link_of[rank]}:
            if not (link.foreign and payload):
                link.send(message, payload)

    def conclude(self, status: str, causes: list[Cause]) -> None:
        self._verdict.conclude(status, causes)
        self._act()

    def warn(self, number: int) -> bool:
        """Whether the signal is taken as notice of preemption."""
        return self._preemption.begin(number)

    def interrupt(self, number: int, grace: float | None = None) -> None:
        grace = self.options.grace_after_signal if grace is None else grace
        self._verdict.interrupt(number, grace)
        self._act()
        if self._wind_down:
            self._stop(m.Stop(signal.SIGTERM, grace, passed_on=number == signal.SIGTERM))

    def kill(self) -> None:
        self._verdict.interrupt(signal.SIGINT, 0)
        self._verdict.kill()
        self._act()

    def expire(self) -> None:
        self._verdict.expire(self.clock.now())
        self._act()
        if self._wind_down:
            self._stop(m.Stop(signal.SIGTERM, self.options.grace_after_failure))

    def _heard(self, link: Link, message: m.Message, payload: bytes) -> None:
        if link not in self._open or (not link.foreign and self.stage.take(link, message, payload)):
            return
        now, ranks = self.clock.now(), self._nodes[link].ranks
        if self._wind_down:
            self._wind_down.hear(message, now)
        if isinstance(message, _FATES):
            if (
                isinstance(message, m.Failed)
                and len(self._exceptions) < _KEPT_EXCEPTIONS
                and not message.symptom
            ):
                self._exceptions[message.rank] = payload
            self._verdict.hear(message, now)
            self._preemption.hear(message)
        elif isinstance(message, m.Ready):
            self._ready(link, message)
        elif isinstance(message, m.Refused):
            self._verdict.lose(ranks, "start", message.message, now)
        elif isinstance(message, m.Signalled):
            self._signalled(link, message.signal)
        elif isinstance(message, m.Signal):
            self.passing.hear(link, message.signal)
        elif isinstance(message, joining.Expired):
            self._verdict.expire(now)
        elif isinstance(message, m.Closed | Lost | joining.Dropped):
            self._leave(link, "it ended its ranks unasked." if isinstance(message, m.Closed) else message.why)
        elif not self._preemption.hear(message):
            self._watch()
        for watcher in self._watchers or ():
            watcher.hear(message, payload)
        self._act()

    def _ready(self, link: Link, ready: m.Ready) -> None:
        if link in self._ports:
            return
        self._ports[link] = ready.ports
        if len(self._ports) < len(self._nodes) or self._verdict.troubled:
            return
        world = self._world()
        for link in self._nodes:
            if link.foreign:
                link.send(joining.Go(*world[:-1], list(world.endpoints)))
            else:
                self.stage.start(link, world, link.hello.interface if link.hello else "")

    def _world(self) -> World:
        endpoints: dict[int, str] = {}
        if FRAMEWORKS[self.options.framework].port_for_each_rank:
            for link, node in self._nodes.items():
                address = link.hello.address if link.hello else link.host
                ports = self._ports[link][-len(node.ranks) :]
                endpoints |= {
                    rank: f"{address}:{port}" for rank, port in zip(node.ranks, ports, strict=False)
                }
        return World(
            run_id=self.plan.name or self.run_id,
            attempt=self._number,
            max_restarts=self.options.max_restarts,
            size=len(self.ranks),
            node_count=len({node.node_rank for node in self._crew.nodes}),
            master_addr=self._crew.master_addr,
            master_port=self._ports[self._link_of[0]][0],
            endpoints=[endpoint for _, endpoint in sorted(endpoints.items())],
        )

    def _signalled(self, link: Link, number: int) -> None:
        if link.foreign and self.plan.least < self.plan.most:
            link.lose(f"its rankrun was stopped by {signal_name(number)}.")
        else:
            self.on_signal(number)

    def _leave(self, link: Link, why: str) -> None:
        self._open.remove(link)
        link.listener = deaf
        self.passing.freeze(link, False)
        self.stage.left(link)
        if link.lost and not self._outage and not self._verdict.ending:
            self._outage = own_outage(link, self._nodes)
        machine = os.uname().nodename if self._outage else ""
        self._verdict.lose(
            self._nodes[link].ranks, "node_lost", self._outage or why, self.clock.now(), machine
        )
        if self._wind_down:
            self._wind_down.forget(self._nodes[link].ranks, self.clock.now())

    def _tick(self) -> None:
        self._alarm = float("inf")
        self._verdict.tick(self.clock.now())
        self._act()

    def _act(self) -> None:
        verdict = self._verdict
        # Not left to the alarm alone: news from thousands of ranks at once keeps the loop from its timers.
        verdict.tick(self.clock.now(), early=not self._open)
        while verdict.orders:
            order = verdict.orders.pop(0)
            if isinstance(order, m.Stop):
                self._decided(order)
            else:
                self.send(order)
        if wind_down := self._wind_down:
            wind_down.tick(self.clock.now())
            while wind_down.orders:
                self.send(wind_down.orders.pop(0))
            if wind_down.over:
                self._cut, overdue = wind_down.unwinding, sorted(wind_down.exiting)
                self._stop(m.Stop(signal.SIGTERM, self.options.grace_after_failure, overdue=overdue))
        deadline = self._wind_down.deadline if self._wind_down else verdict.deadline
        if deadline != self._alarm:
            self._alarm = deadline
            self.clock.set_alarm(self._tick, deadline)
        if not self._open and verdict.ending and self._nodes:
            self._finish(verdict.ending)

    def _decided(self, order: m.Stop) -> None:
        """Only a failure gives peers an error to act on. Any other end needs the signal at once."""
        ending, now = self._verdict.ending, self.clock.now()
        assert ending
        is_first = self._stopped is None and not self._wind_down
        if is_first and ending.causes:
            self.clock.set_alarm(self._tell_cause, now + _TELL_AFTER)
        if is_first and ending.status in ("failed", "error") and ending.causes[0].kind != "start":
            self._wind_down = WindDown(self.ranks, order.grace, now)
        else:
            self._stop(order)

    def _stop(self, order: m.Stop) -> None:
        self._wind_down = None
        if self._stopped is None:
            living = [rank for rank in self.ranks if rank.pid and rank.ended is None]
            self._signalled_ranks = [rank.rank_spec.rank for rank in living]
            self._stopped = [rank.rank_spec.rank for rank in living if not rank.finished]
            if order.signal == signal.SIGTERM:
                self._preemption.halt()
        if self._close_timer:
            self._close_timer.cancel()
        # After success a node may wait for leftovers, for a time that a joined one has not told.
        seconds = max(order.grace, self.options.grace_after_failure, 30) if order.succeeded else order.grace
        self._close_timer = self.loop.later(seconds + _CLOSE_TIME, self._abandon)
        self.send(order._replace(succeeded=False) if self._preemption.heeded else order)

    def _tell_cause(self) -> None:
        """So that waiting for ranks to save hides nothing."""
        ending = self._verdict.ending
        assert ending
        living = [rank.rank_spec.rank for rank in self.ranks if rank.pid and rank.ended is None]
        closing = wording.waiting_for(living, self.options.grace_after_failure)
        subject = f"attempt {self._number + 1}" if self._number < self.options.max_restarts else "job"
        seconds = self.clock.now() - (0 if subject == "job" else self._began)
        text = wording.failure_text(ending, self._reports(), seconds, closing, subject) + "\n"
        if self.spec.prints_failure or not self.spec.sink:
            self.console.note(text)
        for link in self._open:
            if link.foreign:
                link.send(joining.Failing(text))

    def _abandon(self) -> None:
        for link in list(self._open):
            self.note(f"{link.host} has not confirmed that its ranks are gone")
            link.lose("it stopped answering.")

    def _watch(self) -> None:
        if self._watchers is None and self._nodes:
            self._watchers = []
            for name in WATCHERS:
                module, _, cls = name.partition(":")
                self._watchers.append(getattr(importlib.import_module(module), cls)(self))

    def _finish(self, ending: Ending) -> None:
        self._nodes = {}
        self._watch_timer.cancel()
        self._wind_down = None
        for alarm in (self._tick, self._tell_cause):
            self.clock.set_alarm(alarm, None)
        if self._close_timer:
            self._close_timer.cancel()
        self.stage.close()
        self._preemption.close()
        self.passing.close()
        for watcher in self._watchers or ():
            watcher.close()
        self._watchers = []
        verdict, ranks = self._verdict, self._reports()
        if ending.status == "ok" and self._preemption.heeded:
            ending = Ending("interrupted", 128 + self._preemption.signal, [])
        killed = [rank for rank in self._signalled_ranks if ranks[rank].signal == signal.SIGKILL]
        cut = [rank for rank in self._cut if ranks[rank].signal == signal.SIGTERM]
        aftermath = wording.aftermath(
            ending, verdict.followers, self._stopped or [], killed, cut, verdict.late
        )
        first = ending.causes[0] if ending.causes and ending.causes[0].kind == "exception" else None
        exception = next(filter(None, map(self._exceptions.get, first.ranks)), b"") if first else b""
        self._done(Result(ending, ranks, aftermath, exception))

    def _reports(self) -> list[RankReport]:
        logs = self._context.logs
        return [
            RankReport(
                rank=state.rank_spec.rank,
                local_rank=state.rank_spec.local_rank,
                host=state.host,
                pid=state.pid,
                exit_code=state.exited.code if state.exited else None,
                signal=state.exited.signal if state.exited else None,
                seconds=None if state.started is None else round((state.ended or 0) - state.started, 3),
                log=logs.path(state.rank_spec.rank) if self.is_own(state.rank_spec.rank) else None,
            )
            for state in self.ranks
        ]
