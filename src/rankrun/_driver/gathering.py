"""Gets the nodes for an attempt. Here are those that a transport starts; join/ has those that come."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from rankrun._base.errors import OTHER_BUILD, UsageError
from rankrun._base.version import __version__
from rankrun._driver.agent_node import AgentNode
from rankrun._driver.clock import Clock
from rankrun._driver.context import JobContext
from rankrun._driver.link import HungUp, Link, Lost, deaf
from rankrun._driver.membership import Membership, Order
from rankrun._driver.node import Node
from rankrun._driver.orders import Orders
from rankrun._driver.rank_output import RankOutput
from rankrun._model.plan import NodeSpec, count_for, numbered
from rankrun._model.report import Report
from rankrun._transport.table import traits_of
from rankrun._wire import messages as m
from rankrun._wire.loop import Callback
from rankrun._wire.presence import Hello

_PULL_TIME = 1800.0  # for a node's first start of an image


class Gathered(NamedTuple):
    nodes: Sequence[Node]
    master_addr: str
    master_port: int  # 0 for any


class MissingNode(NamedTuple):
    node: NodeSpec
    why: str
    is_predicate: bool = False  # `why` follows the host's name as it is, and is no sentence of its own


OnMissing = Callable[[list[MissingNode]], None]


class Gatherer(Protocol):
    planned: Sequence[NodeSpec]  # as far as their ranks are known before they have come

    def gather(self, done: Callable[[Gathered], object], failed: OnMissing) -> None: ...

    def cancel(self) -> list[MissingNode]:
        """Stops gathering, and says who has not come."""

    def freeze(self, frozen: bool) -> None:
        """This process is being suspended, or has been continued."""

    def announce(self, report: Report, text: str, then: Callback, *, last: bool) -> None:
        """Tells the other rankruns, if there are any, how an attempt has ended."""


class MembershipTimer:
    """Runs a Membership by the job's clock, and carries out its orders."""

    def __init__(self, clock: Clock, membership: Membership, actions: Mapping[Order, Callback]) -> None:
        self.membership = membership
        self._clock, self._actions = clock, actions
        self._alarm: float | None = None

    @property
    def waited(self) -> float:
        return self._clock.now() - self.membership.began

    def update(self) -> None:
        order = self.membership.tick(self._clock.now())
        if self._alarm != self.membership.deadline:
            self._alarm = self.membership.deadline
            self._clock.set_alarm(self._ring, self._alarm)
        if order and order in self._actions:
            self._actions[order]()

    def cancel(self) -> None:
        self._clock.set_alarm(self._ring, None)

    def _ring(self) -> None:
        self._alarm = None
        self.update()


class LaunchedNodes:
    """The nodes whose agents this rankrun starts. With spares or a range, it does with those that come."""

    def __init__(self, context: JobContext) -> None:
        self._context, plan = context, context.plan
        self.planned: Sequence[NodeSpec] = plan.nodes
        self._traits = traits_of(plan)
        self._offered = [*plan.nodes, *plan.spares]
        self._elastic = bool(plan.least) and not plan.rendezvous
        self._least, self._most = (plan.least, plan.most) if self._elastic else (len(plan.nodes),) * 2
        self._places: dict[Link, int] = {}  # a link for each offered node, in their order
        self._let_down: dict[int, str] = {}  # nodes that were lost once, and are not waited for again
        self._timer: MembershipTimer | None = None

    def gather(self, done: Callable[[Gathered], object], failed: OnMissing) -> None:
        self.gather_agents(lambda nodes: done(self.with_master(nodes)), failed)

    def gather_agents(self, done: Callable[[list[AgentNode]], object], failed: OnMissing) -> None:
        self._done, self._failed = done, failed
        plan, options, clock = self._context.plan, self._context.options, self._context.clock
        places = range(len(self._offered))
        usual_limit = max(self._traits.start_limit, _PULL_TIME if options.image else 0)
        self._context.shipper.cancel()
        membership = Membership(
            self._least,
            self._most,
            awaited=places,
            needed=() if self._elastic else places,
            limit=plan.join_limit if self._elastic else options.start_timeout or usual_limit,
            last_call=plan.last_call,
            now=clock.now(),
        )
        actions = {
            Order.START: self._start,
            Order.GIVE_UP: self._give_up,
            Order.RETRY: self._reach,
            Order.REMIND: self._remind,
        }
        self._timer = MembershipTimer(clock, membership, actions)
        self._reach()

    def with_master(self, nodes: list[AgentNode]) -> Gathered:
        address, port = self._context.plan.master
        return Gathered(nodes, address or nodes[0].address, port)

    def cancel(self) -> list[MissingNode]:
        why = "it was still being given the project."
        late = [
            MissingNode(self._offered[self._places[link]], why) for link in self._context.shipper.cancel()
        ]
        return [*self._stop().values(), *late]

    def freeze(self, frozen: bool) -> None:
        """Does nothing: the agents' links belong to the pool, which the job suspends."""

    def announce(self, report: Report, text: str, then: Callback, *, last: bool) -> None:
        then()

    def _stop(self) -> dict[int, MissingNode]:
        timer, self._timer = self._timer, None
        if not timer:
            return {}
        timer.cancel()
        missing = {}
        for link, place in self._places.items():
            link.listener = deaf
            if not link.up:
                late = f"it had not joined after {timer.waited:.0f} s"
                late += f" ({link.awaiting()})." if link.awaiting() else "."
                missing[place] = MissingNode(
                    self._offered[place], link.lost or self._let_down.get(place) or late
                )
        return missing

    def _remember_losses(self) -> None:
        self._let_down.update({place: link.lost for link, place in self._places.items() if link.lost})

    def _reach(self) -> None:
        assert self._timer
        self._remember_losses()
        self._places = {}  # the pool may find more of them dead, which is no news to act on yet
        try:
            hosts = [node.host for node in self._offered]
            links = self._context.agents.reach(self._context.plan.via, hosts, self._context.options)
        except UsageError as error:
            self._stop()
            self._failed([MissingNode(node, str(error)) for node in self._offered])
            return
        self._places = {link: place for place, link in enumerate(links)}
        for link in links:
            link.listener = self._heard
            self._count(link, self._timer.membership)
        self._timer.update()

    def _heard(self, link: Link, message: m.Message, payload: bytes) -> None:
        if self._timer and isinstance(message, Hello | HungUp | Lost) and link in self._places:
            self._count(link, self._timer.membership)
            self._timer.update()

    def _count(self, link: Link, membership: Membership) -> None:
        place = self._places[link]
        if link.hello and (objection := self._objection(link.hello)):
            link.close(objection)
        if link.lost:
            membership.lose(place)
        elif link.up:
            membership.arrive(place)
        else:
            membership.leave(place, awaited=not (self._elastic and place in self._let_down))

    def _objection(self, hello: Hello) -> str:
        if hello.version != __version__:
            return f"it has rankrun {hello.version}, and this is {__version__}. {OTHER_BUILD}"
        if hello.protocol != m.protocol():
            return f"its rankrun is another build of {__version__}, with other messages. {OTHER_BUILD}"
        # An --envfile may give the ranks another Python than the agent's, so they then check for themselves.
        if not self._context.options.envfile and (why := self._context.spec.program.refusal(hello.python)):
            return why
        if not hello.gpus and (kind := self._context.plan.ranks_per) in ("gpu", "xpu"):
            return f"--nproc-per-node {kind} finds no {kind.upper()} there. Give a number, or cpu or auto."
        return ""

    def _start(self) -> None:
        context, plan = self._context, self._context.plan
        for place, missing in self._stop().items():
            if place < len(plan.nodes) and place not in self._let_down:
                context.note(f"going on without {missing.node.host}: {missing.why}")
        links = [link for link in self._places if link.up][: self._most]
        context.shipper.supply(links, partial(self._supplied, links))

    def _supplied(self, links: list[Link], problems: Mapping[Link, str]) -> None:
        context, plan = self._context, self._context.plan
        if problems:
            return self._do_without(problems)
        specs = [self._offered[self._places[link]] for link in links]
        if self._elastic or plan.ranks_per:
            pairs = zip(specs, links, strict=True)
            specs = numbered((spec.host, self._ranks_on(spec, link), spec.gpus) for spec, link in pairs)
        orders, output = Orders(context), RankOutput(context)
        pairs = zip(specs, links, strict=True)
        self._done(
            [AgentNode(context, self._placed(spec, link), link, orders, output) for spec, link in pairs]
        )

    def _do_without(self, problems: Mapping[Link, str]) -> None:
        """Gathers anew if nodes that can be spared have let the job down for the first time."""
        places = {self._places[link]: why for link, why in problems.items()}
        if self._elastic and all(link.lost for link in problems) and places.keys() - self._let_down.keys():
            for place, why in places.items():
                self._context.note(f"going on without {self._offered[place].host}: {why}")
            self._let_down.update(places)
            self.gather_agents(self._done, self._failed)
        else:
            self._failed([MissingNode(self._offered[place], why) for place, why in sorted(places.items())])

    def _ranks_on(self, spec: NodeSpec, link: Link) -> int:
        kind = self._context.plan.ranks_per
        if kind and link.hello and not spec.gpus:
            return count_for(kind, link.hello.gpus, link.hello.cpus, spec.host)
        return len(spec.ranks)

    def _placed(self, spec: NodeSpec, link: Link) -> NodeSpec:
        """Names the node after its real host, where only the agent knows that."""
        return spec._replace(host=link.hello.host) if link.hello and self._traits.agent_names_host else spec

    def _give_up(self) -> None:
        missing = self._stop()
        lost = [missing[place] for link, place in self._places.items() if link.lost]
        if lost and not self._elastic:  # the others had too little time to be blamed
            return self._failed(lost)
        for link in self._places:
            if not link.up:
                link.close()
        self._failed(list(missing.values()))

    def _remind(self) -> None:
        late = [link for link in self._places if not link.up]
        if late and self._timer and not self._traits.is_local:
            names = ", ".join(link.host for link in late[:8])
            names += f" and {len(late) - 8} more" if len(late) > 8 else ""
            why = (late[0].lost or late[0].awaiting()).partition("\n")[0]
            self._context.note(f"waiting for {names} after {self._timer.waited:.0f} s" + (why and f": {why}"))
