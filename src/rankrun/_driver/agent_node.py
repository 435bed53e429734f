"""A node whose agent this rankrun has started. Its ranks' input and output end here."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from rankrun._driver import leftovers
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link, Lost, deaf
from rankrun._driver.node import NodeListener, Terms
from rankrun._driver.orders import Orders
from rankrun._driver.rank_output import RankOutput
from rankrun._model.plan import NodeSpec
from rankrun._model.ranks import RankSpec, World
from rankrun._shipping.relocation import with_texts
from rankrun._wire import messages as m
from rankrun._wire.codec import encode
from rankrun._wire.loop import Callback

if TYPE_CHECKING:
    from rankrun._driver.stdin import StdinForwarder


class AgentNode:
    def __init__(
        self, context: JobContext, spec: NodeSpec, link: Link, orders: Orders, output: RankOutput
    ) -> None:
        assert link.hello
        self.spec, self.link = spec, link
        self.address, self.interface = link.hello.address, link.hello.interface
        self._context, self._orders, self._output = context, orders, output
        first = context.spec.first_message
        self._untold = [(encode(first[0]).decode(), first[1])] if first else []  # until the ranks are started
        self._syncs: deque[Callback] = deque()
        self._owed = 0  # bytes of output for which the agent has not had its credit back
        self._started = self._left = False
        self._stdin: StdinForwarder | None = None

    def prepare(self, ranks: Sequence[RankSpec], terms: Terms, listener: NodeListener) -> None:
        self._ranks, self._terms, self._listener = ranks, terms, listener
        self._prepare = self._orders.prepare(self.link, ranks, terms, self._output.columns(ranks[-1]))
        self.link.listener = self._heard
        self.link.send(self._prepare)

    def start(self, world: World) -> None:
        order = self._orders.start(self._ranks, self._terms, world, self.interface)
        self._output.begin(self._ranks)
        self._context.logs.disk.when_done(partial(self._start, order))  # the ranks' folders must be there

    def send(self, message: m.Message) -> None:
        self.link.send(message)

    def tell(self, data: str, payload: bytes) -> None:
        if self._started:
            self.link.send(m.ToRank(data), payload)
        else:
            self._untold.append((data, payload))

    def sync(self, done: Callback) -> None:
        if self._started:
            self._syncs.append(done)
            self.link.send(m.Sync())
        else:
            done()

    def pause_input(self, paused: bool) -> None:
        if self._stdin:
            self._stdin.pause(paused)

    def announce(self, text: str) -> None:
        """Does nothing, since its console is this rankrun's."""

    def log_of(self, rank: int) -> str | None:
        return self._context.logs.path(rank)

    def _start(self, order: m.Start) -> None:
        if self._left:
            return
        self.link.send(order)
        self._started = True
        while self._untold:
            self.tell(*self._untold.pop(0))
        if self._prepare.stdin == "relay" and self._ranks[0].rank == 0:
            from rankrun._driver.stdin import StdinForwarder

            self._stdin = StdinForwarder(self._context.loop, self.link)

    def _heard(self, link: Link, message: m.Message, payload: bytes) -> None:
        context = self._context
        if isinstance(message, m.Output):
            self._output.write(message.rank, message.stream, payload)
            self._give_credit(len(payload))
        elif isinstance(message, m.FromRank):
            context.on_rank_event(message, self._terms.attempt, payload)
            context.observers.publish(message)
        elif isinstance(message, m.Notice):
            self._output.notice(link.host, message.text)
        elif isinstance(message, m.NotPreloaded):
            self._output.not_preloaded(message)
        elif isinstance(message, m.Installed):
            context.recorder.hear(message)
        elif isinstance(message, m.Sync):
            self._syncs.popleft()()
        elif isinstance(message, m.Credit):
            if self._stdin:
                self._stdin.taken(message.size)
        else:
            if (copy := context.shipper.copies.get(link)) and not isinstance(
                message, m.Refused | m.Closed | Lost
            ):
                # As the user knows them, and so alike for all nodes.
                message = with_texts(message, lambda text: text.replace(copy.folder, copy.roots[0]))
            if isinstance(message, m.Failed):
                self._output.failed(message)
            elif isinstance(message, m.Closed | Lost):
                self._leave(message)
            self._listener(self, message, payload)

    def _give_credit(self, size: int) -> None:
        """Returns credit once console and disk have room, so that a slow reader slows the ranks."""
        self._owed += size
        if self._owed >= self._prepare.window // 4:
            credit, self._owed = partial(self.link.send, m.Credit(self._owed)), 0
            self._context.console.when_room(partial(self._context.logs.disk.when_room, credit))

    def _leave(self, last: m.Closed | Lost) -> None:
        self._started, self._left, self.link.listener = False, True, deaf
        if isinstance(last, m.Closed) and last.left:
            hand_over = partial(leftovers.hand_over, self._context, self.link, self.spec.ranks, last.left)
            self._context.shipper.after_return(hand_over, busy=self.link)
        elif isinstance(last, m.Closed) and last.survivors:
            pids = ", ".join(map(str, last.survivors[:8]))
            self._context.note(
                f"processes {pids} on {self.link.host} outlive SIGKILL; they are stuck in the kernel"
            )
        if self._stdin:
            self._stdin.close()
        while self._syncs:
            self._syncs.popleft()()
