"""Gets the agents for an attempt, and settles which of them run which ranks."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rankrun._base.errors import UsageError
from rankrun._base.version import PYTHON, __version__
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link, Lost, deaf
from rankrun._model.plan import NodeSpec, count_for, numbered
from rankrun._wire.messages import Message
from rankrun._wire.presence import Hello

_START_TIME = {"local": 120.0, "ssh": 120.0, "mpi": 120.0, "slurm": 600.0, "queue": 86400.0}
FIRST_NOTE = 5.0
_GATHER_TIME = 0.3  # hosts that fail for one reason fail at about one time
_RETRY_TIME = 2.0


class Members(NamedTuple):
    nodes: list[NodeSpec]
    links: list[Link]
    master_addr: str
    master_port: int  # 0 for any


class MissingNode(NamedTuple):
    node: NodeSpec
    why: str


class Gatherer(Protocol):
    def gather(
        self, done: Callable[[Members], object], failed: Callable[[list[MissingNode]], object]
    ) -> None: ...

    def cancel(self) -> list[MissingNode]:
        """Stop gathering, and say who has not come."""


class Muster:
    """For nodes that this rankrun starts. With spares or a range, it makes do with those that come."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._clock, plan = context, context.clock, context.plan
        self._via = "local" if plan.via == "join" else plan.via
        self._offered = [*plan.nodes, *plan.spares]
        self._elastic = bool(plan.least) and plan.via != "join"
        self._least, self._most = (plan.least, plan.most) if self._elastic else (len(plan.nodes),) * 2
        self._links: list[Link] = []
        self._let_down: dict[int, str] = {}  # nodes that were lost once, and are not waited for again
        self._unheard: set[Link] = set()

    def gather(
        self, done: Callable[[Members], object], failed: Callable[[list[MissingNode]], object]
    ) -> None:
        self._done, self._failed = done, failed
        plan, options = self._context.plan, self._context.options
        self._began = self._clock.now()
        limit = plan.patience if self._elastic else options.start_timeout or _START_TIME[self._via]
        self._clock.set_alarm(self._give_up, self._began + limit)
        self._clock.set_alarm(self._say_waiting, self._began + FIRST_NOTE)
        self._last_call_set = False
        self._reach()

    def cancel(self) -> list[MissingNode]:
        for alarm in (self._give_up, self._say_waiting, self._reach, self._go, self._fail):
            self._clock.set_alarm(alarm, None)
        absent = []
        for index, (node, link) in enumerate(zip(self._offered, self._links, strict=False)):
            link.listener = deaf
            if not link.up:
                late = f"it had not joined after {self._clock.now() - self._began:.0f} s"
                late += f" ({link.awaiting()})." if link.awaiting() else "."
                absent.append(MissingNode(node, link.lost or self._let_down.get(index) or late))
        return absent

    def _reach(self) -> None:
        self._let_down.update({index: link.lost for index, link in enumerate(self._links) if link.lost})
        try:
            hosts = [node.host for node in self._offered]
            self._links = self._context.agents.reach(self._via, hosts, self._context.options)
        except UsageError as error:
            self.cancel()
            self._failed([MissingNode(node, str(error)) for node in self._offered])
            return
        self._unheard = {link for link in self._links if not link.hello}
        for link in self._links:
            link.listener = self._heard
            self._vet(link)
        self._consider()

    def _heard(self, link: Link, message: Message, payload: bytes) -> None:
        if isinstance(message, Hello):
            self._vet(link)
        if isinstance(message, Hello | Lost):
            self._unheard.discard(link)
            if link.lost or self._elastic or not self._unheard:
                self._consider()

    def _vet(self, link: Link) -> None:
        hello = link.hello
        if hello and hello.version != __version__:
            link.close(
                f"it has rankrun {hello.version}, and this is {__version__}. Install one version on all."
            )
        elif hello and hello.python != PYTHON and self._context.spec.program.kind == "entry":
            link.close(
                f"it has Python {hello.python}, and a function from Python {PYTHON} cannot run there. "
                "Name a matching interpreter with --python."
            )
        elif hello and not hello.gpus and (kind := self._context.plan.ranks_per) in ("gpu", "xpu"):
            link.close(
                f"--nproc-per-node {kind} finds no {kind.upper()} there. Give a number, or cpu or auto."
            )

    def _consider(self) -> None:
        now, up = self._clock.now(), sum(link.up for link in self._links)
        if not self._elastic:
            if up == len(self._links):
                self._go()
            elif all(link.up or link.lost for link in self._links):
                self._fail()
            elif any(link.lost for link in self._links):
                self._clock.set_alarm(self._fail, now + _GATHER_TIME)
            return
        hoped = [link for index, link in enumerate(self._links) if link.up or self._may_come(index)]
        if up >= self._least and all(link.up for link in hoped[: self._most]):
            self._go()
        elif up >= self._least and not self._last_call_set:
            self._last_call_set = True
            self._clock.set_alarm(self._go, now + self._context.plan.last_call)
        elif up < self._least and any(link.lost for link in self._links):
            self._clock.set_alarm(self._reach, now + _RETRY_TIME)

    def _may_come(self, index: int) -> bool:
        return not self._links[index].lost and index not in self._let_down

    def _go(self) -> None:
        present = [pair for pair in zip(self._offered, self._links, strict=True) if pair[1].up][: self._most]
        if len(present) < self._least:
            self._last_call_set = False
            return
        absent = self.cancel()
        nodes, links = [node for node, _ in present], [link for _, link in present]
        if self._elastic or self._context.plan.ranks_per:
            nodes = numbered((node.host, self._count(node, link), node.gpus) for node, link in present)
        if self._via in ("queue", "mpi"):  # only the agents know where they were put
            nodes = [
                node._replace(host=_real_host(node, link)) for node, link in zip(nodes, links, strict=True)
            ]
        for node, why in absent:
            if node in self._context.plan.nodes and self._offered.index(node) not in self._let_down:
                self._context.note(f"going on without {node.host}: {why}")
        (address, port), hello = self._context.plan.master, links[0].hello
        assert hello
        self._done(Members(nodes, links, address or hello.address, port))

    def _count(self, node: NodeSpec, link: Link) -> int:
        ranks_per = self._context.plan.ranks_per
        if ranks_per and link.hello and not node.gpus:
            return count_for(ranks_per, link.hello.gpus, link.hello.cpus, node.host)
        return len(node.ranks)

    def _fail(self) -> None:
        lost = [node for node, link in zip(self._offered, self._links, strict=True) if link.lost]
        self._failed([absence for absence in self.cancel() if absence.node in lost])

    def _give_up(self) -> None:
        if sum(link.up for link in self._links) >= self._least:
            return self._go()
        absent = self.cancel()
        for link in self._links:
            if not link.up:
                link.close()
        self._failed(absent)

    def _say_waiting(self) -> None:
        late = [link for link in self._links if not link.up]
        waited = self._clock.now() - self._began
        if late and self._via != "local":
            names = ", ".join(link.host for link in late[:8])
            names += f" and {len(late) - 8} more" if len(late) > 8 else ""
            why = (late[0].lost or late[0].awaiting()).partition("\n")[0]
            self._context.note(f"waiting for {names} after {waited:.0f} s" + (f": {why}" if why else ""))
        self._clock.set_alarm(self._say_waiting, self._began + waited * 4)


def _real_host(node: NodeSpec, link: Link) -> str:
    return link.hello.host if link.hello and node.host.startswith("queue-") else node.host
