"""Takes in the nodes that join this rankrun's job, and numbers their ranks for each attempt."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial

from rankrun._base.text import shorten
from rankrun._base.version import __version__
from rankrun._driver.agent_node import AgentNode
from rankrun._driver.context import JobContext
from rankrun._driver.gathering import Gathered, LaunchedNodes, MembershipTimer, MissingNode, OnMissing
from rankrun._driver.join import vetting
from rankrun._driver.join.relay_node import RelayNode
from rankrun._driver.join.rival import RivalSearch
from rankrun._driver.link import HungUp, Link, Lost
from rankrun._driver.membership import Membership, Order
from rankrun._driver.node import Node
from rankrun._environ import network
from rankrun._model.plan import MAX_RANKS, NodeSpec, Rendezvous, numbered
from rankrun._model.report import Report
from rankrun._model.stack_groups import rank_set
from rankrun._wire.codec import UP, Message
from rankrun._wire.joining import Admitted, Candidate, Over, ReportPart
from rankrun._wire.loop import Callback, Timer
from rankrun._wire.presence import Hello

_MOST_STRANGERS = 128
_KNOCK_TIME = 10.0
_FAREWELL_TIME = 3.0
_REFUSAL_TIME = 2.0  # for other nodes with the same mistake to come, and be told of it
_REPORT_PART = 1 << 20  # characters, which even doubled by JSON's escapes fit a frame's header


def listen(rendezvous: Rendezvous) -> socket.socket:
    """Opens the port on every interface, unless the nodes were told to meet on the loopback."""
    if rendezvous.host not in ("localhost", network.LOOPBACK):
        return network.listen_everywhere(rendezvous.port)
    listener = socket.create_server((network.LOOPBACK, rendezvous.port), backlog=4096)
    listener.setblocking(False)
    return listener


class JoinedNodes:
    """The Gatherer of a coordinator. Its own node has place 0, and the others as many more as have come."""

    planned: Sequence[NodeSpec] = ()

    def __init__(self, context: JobContext, listener: socket.socket) -> None:
        assert context.plan.rendezvous
        self._context, self._plan, self._rendezvous = context, context.plan, context.plan.rendezvous
        self._loop, self._where = context.loop, f"{self._rendezvous.host}:{self._rendezvous.port}"
        self._listener: socket.socket | None = listener
        self._protocol = vetting.protocol_of(context.spec.observers)
        self._launched = LaunchedNodes(context)
        self._own: AgentNode | None = None
        self._address = network.LOOPBACK  # at which the others have reached this node
        self._strangers: dict[Link, str] = {}  # with the address at which each has
        self._members: dict[Link, Candidate] = {}
        self._gone: dict[tuple[str, int | None], list[str]] = {}  # why, by host and node rank
        self._holders: dict[int | None, Link] = {}  # the last to come with each node rank
        self._timer: MembershipTimer | None = None  # while nodes are being gathered
        self._waited = 0.0
        self._is_first = True
        self._search: RivalSearch | None = None
        self._refusal = ""  # the last, as a sentence
        self._refused_tasks = 0  # of this node's own Slurm step
        self._doom: Timer | None = None

    def gather(self, done: Callable[[Gathered], object], failed: OnMissing) -> None:
        self._done, self._failed, self._own = done, failed, None
        plan, clock = self._plan, self._context.clock
        try:
            self._listener = self._listener or listen(self._rendezvous)
        except OSError as error:
            why = f"port {self._rendezvous.port} cannot be opened again ({error.strerror}). Choose another."
            return failed([MissingNode(plan.nodes[0], why)])
        self._loop.on_readable(self._listener.fileno(), self._accept)
        membership = Membership(
            plan.least,
            plan.most,
            awaited=range(plan.most if self._is_first else 1),  # a restart waits for no more than it needs
            needed=range(1 if self._rendezvous.reopens else plan.most),
            limit=plan.join_limit,
            last_call=plan.last_call,
            now=clock.now(),
        )
        actions = {Order.START: self._start, Order.GIVE_UP: self._give_up, Order.REMIND: self._remind}
        self._timer = MembershipTimer(clock, membership, actions)
        for place, link in enumerate(self._members, 1):
            link.listener = self._heard
            membership.arrive(place)
        for link in [link for link in self._members if link.lost]:
            self._remove(link)
        if self._is_first and self._rendezvous.reopens and self._rendezvous.node_rank == 0:
            self._search = RivalSearch(self._context, self._outranked)
        self._launched.gather_agents(self._own_ready, self._fail)
        if self._timer:
            self._timer.update()

    def cancel(self) -> list[MissingNode]:
        for pending in (self._search, self._doom):
            if pending:
                pending.cancel()
        if self._timer:
            self._timer.cancel()
            self._waited, self._timer = self._timer.waited, None
        return self._launched.cancel() or self._missing()

    def freeze(self, frozen: bool) -> None:
        for link in self._members:
            (link.suspend if frozen else link.resume)()

    def announce(self, report: Report, text: str, then: Callback, *, last: bool) -> None:
        if last:
            self._stop_listening()  # a node's next job must not knock here
        data = json.dumps(report, default=vars)
        parts = [ReportPart(data[at : at + _REPORT_PART]) for at in range(0, len(data), _REPORT_PART)]
        for link in self._members:
            for message in (*parts, Over(text, last)):
                link.send(message)
        if last:
            self._see_off(then)
        else:
            then()

    def _see_off(self, done: Callback) -> None:
        """Waits until each node has read the last announcement, and has hung up."""

        def finish() -> None:
            timer.cancel()
            for link in self._members:
                link.close()
            done()

        def left(link: Link, message: Message, payload: bytes) -> None:
            if isinstance(message, Lost):
                waiting.discard(link)
                if not waiting:
                    finish()

        timer = self._loop.later(_FAREWELL_TIME, finish)
        waiting = {link for link in self._members if not link.lost}
        for link in waiting:
            link.listener = left
        if not waiting:
            finish()

    def _accept(self) -> None:
        assert self._listener
        try:
            sock, _ = self._listener.accept()
            with sock:
                address = network.plain(sock.getsockname()[0])
                link = vetting.link_over(sock, self._context, "", UP)
        except OSError:
            return
        if len(self._strangers) >= _MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        link.listener = self._heard
        self._strangers[link] = address
        self._loop.later(_KNOCK_TIME, partial(self._turn_away, link))

    def _turn_away(self, link: Link) -> None:
        if self._strangers.pop(link, None):
            link.close()

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        if link in self._members:
            if isinstance(message, Lost):
                self._remove(link)
        elif isinstance(message, Candidate) and (message.node_rank, message.host) != (0, os.uname().nodename):
            refusal = self._objection(message)
            link.send(Admitted(refusal, late=not self._timer))
            if refusal:
                self._refused(message, refusal)
            else:
                self._admit(link, message)
        else:  # it is no rankrun, or this one in search of a rival
            self._turn_away(link)
        if self._timer:
            self._timer.update()

    def _objection(self, candidate: Candidate) -> str:
        setup, place = vetting.setup_of(self._context), candidate.node_rank
        if candidate.version != __version__:
            return f"it has rankrun {__version__}, and this node {candidate.version}. Install one version."
        if candidate.protocol != self._protocol:
            return f"it has another build of rankrun {__version__}, with other messages. Install one build."
        if candidate.name != self._rendezvous.name:
            return "it coordinates another job. Give all nodes one --rdzv-id, and each job its own port."
        if candidate.setup != setup or (place is None) != (self._rendezvous.node_rank is None):
            return f"it was started with {setup}. Give all nodes the same, and the same --rdzv-backend."
        if place is not None and (self._is_taken(place) or not 0 < place < self._plan.most):
            from rankrun._driver.join.advice import on_node_ranks

            holder = self._holders[place].host if self._is_taken(place) else self._plan.nodes[0].host
            return f"node rank {place} is taken by {holder}. {on_node_ranks(self._context.environ)}"
        if not 0 < candidate.ranks <= MAX_RANKS // self._plan.most:
            return f"{candidate.ranks} ranks on each node would be more than {MAX_RANKS:,} in all."
        return ""

    def _is_taken(self, node_rank: int) -> bool:
        """A node that was lost in the running attempt is still a member, but holds nothing."""
        holder = self._holders.get(node_rank)
        return bool(holder and not holder.lost)

    def _refused(self, candidate: Candidate, refusal: str) -> None:
        """Says so while nodes are lacking, and gives up if srun has too few other tasks to bring them."""
        from rankrun._driver.join import advice

        if not self._timer:
            return
        env, least, here = self._context.environ, self._plan.least, self._plan.nodes[0].host
        is_news = not self._refusal  # anybody can knock, and is not to fill the console
        self._refusal = f"The node on {here} turned {shorten(candidate.host)!r} away: {refusal}"
        self._refused_tasks += bool(candidate.step) and candidate.step == advice.own_step(env)
        if 0 <= advice.tasks_in_step(env) - least < self._refused_tasks and not self._doom:
            self._doom = self._loop.later(_REFUSAL_TIME, partial(self._cannot_meet, self._refusal))
        elif is_news:
            self._context.note(self._refusal[0].lower() + self._refusal[1:])

    def _outranked(self, refusal: str) -> None:
        why = f"it has node rank 0, but the node at {self._where} is another, and turned it away: {refusal}"
        self._fail([MissingNode(NodeSpec(self._plan.nodes[0].host, [], -1), why)])

    def _cannot_meet(self, why: str) -> None:
        here = NodeSpec(self._plan.nodes[0].host, [], -1)
        self._fail([MissingNode(here, f"the other nodes cannot all join it. {why}")])

    def _advice(self) -> tuple[str, bool]:
        """Says why nodes may be lacking at the job's start, and whether that is certain."""
        from rankrun._driver.join.advice import why_nobody_comes

        if self._refusal or not self._is_first:
            return self._refusal, False
        return why_nobody_comes(self._plan, self._context.environ, is_alone=not (self._members or self._gone))

    def _admit(self, link: Link, candidate: Candidate) -> None:
        if self._search:
            self._search.cancel()
        reached_at = self._strangers.pop(link)
        if network.is_loopback(self._address) and not network.is_loopback(reached_at):
            self._address = reached_at
        link.host = candidate.host
        link.greeted(Hello(candidate.version, candidate.host, "", candidate.address))
        self._members[link], self._holders[candidate.node_rank] = candidate, link
        if reasons := self._gone.get((candidate.host, candidate.node_rank)):
            reasons.pop()
        if self._timer:
            self._timer.membership.arrive(len(self._members))

    def _remove(self, link: Link) -> None:
        if self._timer:
            if self._rendezvous.reopens:
                self._timer.membership.leave(len(self._members), awaited=self._is_first)
            else:
                self._timer.membership.lose(len(self._members))
        candidate = self._members.pop(link)
        if candidate.node_rank is None or not self._is_taken(candidate.node_rank):
            self._gone.setdefault((candidate.host, candidate.node_rank), []).append(link.lost)

    def _own_ready(self, nodes: list[AgentNode]) -> None:
        assert self._timer
        [self._own] = nodes
        self._own.link.listener = self._own_heard
        self._timer.membership.arrive(0)
        self._timer.update()

    def _own_heard(self, link: Link, message: Message, payload: bytes) -> None:
        """Starts another agent if this node's own ends while the others are awaited."""
        if self._timer and isinstance(message, HungUp | Lost):
            self._timer.membership.leave(0, awaited=True)
            if isinstance(message, Lost):
                self._launched.gather_agents(self._own_ready, self._fail)

    def _start(self) -> None:
        own, plan = self._own, self._plan
        assert own
        self.cancel()
        self._is_first, self._gone, self._refusal = False, {}, ""
        chosen = sorted(self._members.items(), key=lambda member: member[1].node_rank or 0)[: plan.most - 1]
        shares = [(own.spec.host, len(own.spec.ranks)), *((one.host, one.ranks) for _, one in chosen)]
        own.spec, *specs = self._numbered(shares)
        own.address = self._context.options.local_addr or self._address
        own.interface = network.interface_for(own.address)
        nodes: list[Node] = [own]
        for spec, (link, candidate) in zip(specs, chosen, strict=True):
            address = self._address if network.is_loopback(candidate.address) else candidate.address
            nodes.append(RelayNode(spec, link, address, dispensable=plan.least < plan.most))
        # With fixed places nobody else is expected, so the agreed port can go to the ranks' store.
        fixed = self._rendezvous.node_rank is not None and plan.least == plan.most
        if fixed:
            self._stop_listening()
        self._done(Gathered(nodes, plan.master[0] or own.address, self._rendezvous.port if fixed else 0))

    def _numbered(self, shares: list[tuple[str, int]]) -> list[NodeSpec]:
        nodes = numbered((host, count, ()) for host, count in shares)
        if not self._rendezvous.placed:
            return nodes
        machines = {host: index for index, host in enumerate(dict.fromkeys(host for host, _ in shares))}
        return [node._replace(node_rank=machines[node.host]) for node in nodes]

    def _missing(self) -> list[MissingNode]:
        short = self._plan.least - 1 - len(self._members)
        if short <= 0:
            return []
        missing = [
            MissingNode(NodeSpec(host, [], -1), f"it was lost, and has not come back: {why}")
            for (host, _), reasons in self._gone.items()
            for why in reasons
        ]
        if short > len(missing) and (self._rendezvous.reopens or not missing):
            cure = "Start rankrun on every node, and check that they can reach that address."
            why = f"had not joined {self._where} after {self._waited:.0f} s. {self._advice()[0] or cure}"
            missing.append(MissingNode(NodeSpec(self._awaited(short), [], -1), why, is_predicate=True))
        return missing

    def _awaited(self, short: int) -> str:
        if self._rendezvous.node_rank is None:
            here = ", ".join([self._plan.nodes[0].host, *(one.host for one in self._members.values())][:8])
            return f"{short} of {self._plan.least} nodes (present: {here})"
        ranks = set(range(1, self._plan.most)) - {one.node_rank for one in self._members.values()}
        return (
            f"{'task' if self._rendezvous.placed else 'node rank'}{'s' * (len(ranks) > 1)} {rank_set(ranks)}"
        )

    def _give_up(self) -> None:
        own_or_others = self.cancel()
        self._failed(self._missing() or own_or_others)

    def _fail(self, missing: list[MissingNode]) -> None:
        self.cancel()
        self._failed(missing)

    def _remind(self) -> None:
        assert self._timer
        advice, is_certain = self._advice()
        short = self._plan.least - 1 - len(self._members)
        if is_certain and short > 0:
            self._cannot_meet(advice)
        elif short > 0 or (advice and not self._members):  # an elastic job would go on alone
            whom, waited = self._awaited(short) if short > 0 else "more nodes", self._timer.waited
            note = f"waiting for {whom} to join {self._where}, after {waited:.0f} s"
            self._context.note(note + (advice and f". {advice}"))

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.close_fd(self._listener.detach())
            self._listener = None
        for link in list(self._strangers):
            self._turn_away(link)
