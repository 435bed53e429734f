"""The coordinating rankrun's side: takes in the other nodes, and numbers their ranks for each attempt."""

import json
import socket
from collections.abc import Callable
from functools import partial

from rankrun._base.version import __version__
from rankrun._driver.context import JobContext
from rankrun._driver.join import terms, vetting
from rankrun._driver.link import Link, Lost
from rankrun._driver.muster import FIRST_NOTE, Members, MissingNode, Muster
from rankrun._environ import network
from rankrun._model.plan import MAX_RANKS, NodeSpec, Rendezvous, numbered
from rankrun._model.report import Report
from rankrun._wire import messages as m
from rankrun._wire.channel import Channel
from rankrun._wire.joining import Admitted, Candidate, Over
from rankrun._wire.presence import Hello

_MOST_STRANGERS = 128
_KNOCK_TIME = 10.0
_FAREWELL_TIME = 3.0


def listen(rendezvous: Rendezvous) -> socket.socket:
    """On every interface, unless the nodes were told to meet on the loopback."""
    if rendezvous.host not in ("localhost", network.LOOPBACK):
        return network.listen_everywhere(rendezvous.port)
    door = socket.create_server((network.LOOPBACK, rendezvous.port), backlog=4096)
    door.setblocking(False)
    return door


class Lobby:
    def __init__(self, context: JobContext, door: socket.socket) -> None:
        assert context.plan.rendezvous
        self._context, self._plan, self._rendezvous = context, context.plan, context.plan.rendezvous
        self._clock, self._loop = context.clock, context.loop
        self._door: socket.socket | None = door
        self._muster = Muster(context)
        self._own: Members | None = None
        self._address = network.LOOPBACK  # at which the others have reached this node
        self._strangers: dict[Link, str] = {}
        self._members: dict[Link, Candidate] = {}
        self._gone: list[tuple[Candidate, str]] = []
        self._done: Callable[[Members], object] | None = None
        self._rounds = 0

    @property
    def links(self) -> list[Link]:
        return list(self._members)

    def gather(
        self, done: Callable[[Members], object], failed: Callable[[list[MissingNode]], object]
    ) -> None:
        self._done, self._failed, self._own = done, failed, None
        self._began = self._clock.now()
        self._last_call = False
        for link in list(self._members):
            link.listener = self._heard
            if link.lost:
                self._gone.append((self._members.pop(link), link.lost))
        try:
            self._door = self._door or listen(self._rendezvous)
        except OSError as error:
            why = f"port {self._rendezvous.port} cannot be opened again ({error.strerror}). Choose another."
            return self._fail([MissingNode(self._plan.nodes[0], why)])
        self._loop.on_readable(self._door.fileno(), self._accept)
        hopeless = self._gone and not self._rendezvous.reopens
        self._clock.set_alarm(self._give_up, self._began + (0 if hopeless else self._plan.patience))
        self._clock.set_alarm(self._say_waiting, self._began + FIRST_NOTE)
        self._muster.gather(self._own_ready, self._fail)

    def cancel(self) -> list[MissingNode]:
        self._done = None
        for alarm in (self._give_up, self._say_waiting, self._go):
            self._clock.set_alarm(alarm, None)
        return self._muster.cancel() or self._missing()

    def announce(self, report: Report, text: str, *, last: bool) -> None:
        if last:
            self._shut_door()  # a node's next job must not knock here
        over = Over(json.dumps(report, default=vars), text, last)
        for link in self._members:
            link.send(over)

    def close(self, done: Callable[[], object]) -> None:
        """Each node hangs up once it has read the last announcement."""

        def finish() -> None:
            timer.cancel()
            for link in self._members:
                link.close()
            done()

        def left(link: Link, message: m.Message, payload: bytes) -> None:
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
        assert self._door
        try:
            sock, _ = self._door.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            address = network.plain(sock.getsockname()[0])
        except OSError:
            return
        if len(self._strangers) >= _MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        link = Link(self._loop, "", self._context.options.node_timeout, foreign=True)
        link.attach(
            Channel(self._loop, sock.detach(), payloads=False), lambda _: link.lose("its rankrun ended.")
        )
        link.listener = self._heard
        self._strangers[link] = address
        self._loop.later(_KNOCK_TIME, partial(self._turn_away, link))

    def _turn_away(self, link: Link) -> None:
        if self._strangers.pop(link, None):
            link.close()

    def _heard(self, link: Link, message: m.Message, payload: bytes) -> None:
        if link in self._members:
            if isinstance(message, Lost):
                self._gone.append((self._members.pop(link), message.why))
        elif isinstance(message, Candidate) and vetting.is_sound(message, (Candidate,)):
            refusal = self._objection(message)
            link.send(Admitted(refusal, late=self._done is None))
            if not refusal:
                self._admit(link, message)
        else:
            self._turn_away(link)

    def _objection(self, candidate: Candidate) -> str:
        setup = terms.setup_of(self._context)
        taken = {
            self._rendezvous.node_rank,
            *(one.node_rank for link, one in self._members.items() if not link.lost),
        }
        if candidate.version != __version__:
            return f"it has rankrun {__version__}, and this node {candidate.version}. Install one version."
        if candidate.name != self._rendezvous.name:
            return "it coordinates another job. Give all nodes one --rdzv-id, and each job its own port."
        if candidate.setup != setup or (candidate.node_rank is None) != (self._rendezvous.node_rank is None):
            return f"it was started with {setup}. Give all nodes the same, and the same --rdzv-backend."
        if candidate.node_rank is not None and (
            candidate.node_rank in taken or not 0 < candidate.node_rank < self._plan.most
        ):
            return f"node rank {candidate.node_rank} is taken. Give each node its own --node-rank."
        if not 0 < candidate.ranks <= MAX_RANKS // self._plan.most:
            return f"{candidate.ranks} ranks on each node would be more than {MAX_RANKS:,} in all."
        return ""

    def _admit(self, link: Link, candidate: Candidate) -> None:
        reached_at = self._strangers.pop(link)
        if network.is_loopback(self._address) and not network.is_loopback(reached_at):
            self._address = reached_at
        link.host = candidate.host
        link.greeted(Hello(candidate.version, candidate.host, "", candidate.address))
        self._members[link] = candidate
        self._gone = [
            (old, why)
            for old, why in self._gone
            if (old.host, old.node_rank) != (candidate.host, candidate.node_rank)
        ]
        self._consider()

    def _own_ready(self, crew: Members) -> None:
        self._own = crew
        self._consider()

    def _consider(self) -> None:
        present = 1 + len(self._members)
        if not (self._done and self._own) or present < self._plan.least:
            return
        if present >= self._plan.most or self._rounds:
            self._go()
        elif not self._last_call:
            self._last_call = True
            self._clock.set_alarm(self._go, self._clock.now() + self._plan.last_call)

    def _go(self) -> None:
        done, own, options = self._done, self._own, self._context.options
        self._last_call = False
        if not (done and own) or 1 + len(self._members) < self._plan.least:
            return
        self.cancel()
        self._rounds += 1
        self._gone = []
        members = sorted(self._members.items(), key=lambda member: member[1].node_rank or 0)
        chosen = members[: self._plan.most - 1]
        address = options.local_addr or self._address
        links = [own.links[0], *(link for link, _ in chosen)]
        for link in links:
            assert link.hello
            if not link.foreign:
                link.hello = link.hello._replace(address=address, interface=terms.interface_for(address))
            elif network.is_loopback(link.hello.address):  # it is on this machine
                link.hello = link.hello._replace(address=self._address)
        shares = [
            (own.nodes[0].host, len(own.nodes[0].ranks)),
            *((candidate.host, candidate.ranks) for _, candidate in chosen),
        ]
        # With fixed places nobody else is expected, so the agreed port can go to the ranks' store.
        fixed = self._rendezvous.node_rank is not None and self._plan.least == self._plan.most
        if fixed:
            self._shut_door()
        nodes = self._numbered(shares)
        for link, node in zip(links[1:], nodes[1:], strict=True):
            link.vet = partial(vetting.is_sound, kinds=vetting.FROM_FOLLOWER, ranks=set(node.ranks))
        done(Members(nodes, links, self._plan.master[0] or address, self._rendezvous.port if fixed else 0))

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
        absent = [
            MissingNode(NodeSpec(candidate.host, [], -1), f"it was lost, and has not come back: {why}")
            for candidate, why in self._gone
        ]
        if short > len(absent):
            waited = self._clock.now() - self._began
            why = (
                f"had not joined {self._rendezvous.host}:{self._rendezvous.port} after {waited:.0f} s. "
                "Start rankrun on every node, and check that they can reach that address."
            )
            absent.append(MissingNode(NodeSpec(self._awaited(short), [], -1), why))
        return absent

    def _awaited(self, short: int) -> str:
        if self._rendezvous.node_rank is None:
            here = ", ".join(
                [self._plan.nodes[0].host, *(candidate.host for candidate in self._members.values())][:8]
            )
            return f"{short} of {self._plan.least} nodes (present: {here})"
        from rankrun._model.stack_groups import rank_set

        ranks = set(range(1, self._plan.most)) - {candidate.node_rank for candidate in self._members.values()}
        return (
            f"{'task' if self._rendezvous.placed else 'node rank'}{'s' * (len(ranks) > 1)} {rank_set(ranks)}"
        )

    def _give_up(self) -> None:
        if self._own and 1 + len(self._members) >= self._plan.least:
            self._go()
        else:
            self._fail(self._missing() or self._muster.cancel())

    def _fail(self, absent: list[MissingNode]) -> None:
        self.cancel()
        self._failed(absent)

    def _say_waiting(self) -> None:
        waited = self._clock.now() - self._began
        if (short := self._plan.least - 1 - len(self._members)) > 0:
            where = f"{self._rendezvous.host}:{self._rendezvous.port}"
            self._context.note(f"waiting for {self._awaited(short)} to join {where}, after {waited:.0f} s")
        self._clock.set_alarm(self._say_waiting, self._began + 4 * waited)

    def _shut_door(self) -> None:
        if self._door:
            self._loop.close_fd(self._door.detach())
            self._door = None
        for link in list(self._strangers):
            self._turn_away(link)
