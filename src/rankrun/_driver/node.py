"""What an attempt needs of a node, be that its own agent or another rankrun's relay."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from rankrun._driver.evidence import RankState
from rankrun._driver.link import Link
from rankrun._model.plan import NodeSpec
from rankrun._model.ranks import RankSpec, World
from rankrun._model.report import RankReport
from rankrun._wire.codec import Message
from rankrun._wire.loop import Callback

# Hears all that concerns the attempt as a whole. The last message is a Closed or a Lost.
NodeListener = Callable[["Node", Message, bytes], object]


class Terms(NamedTuple):
    """What the nodes of one attempt must know before any of them is ready."""

    attempt: int  # from 0
    ranks: Sequence[RankSpec]
    node_count: int
    master_port: int  # 0 for any
    hash_seed: int
    restarts: bool  # another attempt follows if this one fails


class Node(Protocol):
    """One node for the time of one attempt."""

    spec: NodeSpec
    link: Link
    address: str  # at which the other nodes reach it

    def prepare(self, ranks: Sequence[RankSpec], terms: Terms, listener: NodeListener) -> None:
        """Has the node get ready for these ranks. It answers with Ready or Refused."""

    def start(self, world: World) -> None: ...

    def send(self, message: Message) -> None: ...

    def tell(self, data: str, payload: bytes) -> None:
        """Passes data to the entry function of each rank that runs this rankrun's program."""

    def sync(self, done: Callback) -> None:
        """Calls back when all that its ranks have printed here so far has been dealt with."""

    def pause_input(self, paused: bool) -> None: ...

    def announce(self, text: str) -> None:
        """Shows the text there, if the node has a console of its own."""

    def log_of(self, rank: int) -> str | None:
        """The rank's log, if this rankrun keeps it."""


class Members:
    """The nodes and ranks that one rankrun follows in an attempt. A relay follows only its own."""

    def __init__(self, nodes: Sequence[Node], ranks: Iterable[RankState]) -> None:
        self.nodes = nodes
        self.ranks = {state.rank_spec.rank: state for state in ranks}
        self.open = set(nodes)  # those that have neither closed nor been lost
        self.node_of = {rank: node for node in nodes for rank in node.spec.ranks}

    def prepare(self, terms: Terms, listener: NodeListener) -> None:
        for node in self.nodes:
            node.prepare([self.ranks[rank].rank_spec for rank in node.spec.ranks], terms, listener)

    def send(self, message: Message) -> None:
        """Sends it to the node of the rank that it names, or else to all."""
        rank = getattr(message, "rank", None)
        for node in self.open if rank is None else self.open & {self.node_of.get(rank)}:
            node.send(message)

    def tell(self, data: str, payload: bytes) -> None:
        for node in self.open:
            node.tell(data, payload)

    def sync(self, done: Callback) -> None:
        left = len(self.open) + 1

        def one_done() -> None:
            nonlocal left
            left -= 1
            if not left:
                done()

        for node in list(self.open):
            node.sync(one_done)
        one_done()

    def reports(self) -> list[RankReport]:
        return [state.report(self.node_of[rank].log_of(rank)) for rank, state in self.ranks.items()]
