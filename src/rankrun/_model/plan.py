"""Describes which rank runs where, and how the nodes are reached, as _plan/ has decided for the driver."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rankrun._base.errors import UsageError

MAX_RANKS = 1_000_000


class NodeSpec(NamedTuple):
    """The share of one agent. Where a launcher starts a task for each rank, a machine has several."""

    host: str
    ranks: list[int]
    node_rank: int
    gpus: tuple[int, ...] = ()  # one for each rank, when the user chose them


class Rendezvous(NamedTuple):
    """Where rankruns that were started one by one find each other."""

    host: str | None  # None: ask the launcher around this process
    port: int
    leads: bool | None  # None: whichever node has that address and opens the port first
    node_rank: int | None  # None: given out in order of arrival
    name: str  # of the job, so that another job's node is turned away
    placed: bool = False  # the launcher has numbered the ranks already
    reopens: bool = True  # a lost node may be started again, and is worth waiting for


class Plan(NamedTuple):
    via: str  # the transport. A node that joins others has the local one, and a rendezvous
    why: str
    nodes: list[NodeSpec]  # when joining, only this one
    least: int = 0  # nodes that the job can run on, if that is not exactly those listed
    most: int = 0
    spares: tuple[NodeSpec, ...] = ()
    ranks_per: str | None = None  # gpu, xpu, cpu or auto: each node says how many ranks it takes
    join_limit: float = 600.0  # for enough nodes to come
    last_call: float = 30.0  # for more to come, once there are enough
    rendezvous: Rendezvous | None = None
    name: str | None = None  # the run id that the user chose
    master: tuple[str | None, int] = (None, 0)  # the address and port that the user chose

    @property
    def world_size(self) -> int:
        return sum(len(node.ranks) for node in self.nodes)


def numbered(shares: Iterable[tuple[str, int | None, Sequence[int]]]) -> list[NodeSpec]:
    """Makes nodes with consecutive ranks, from each one's host, count of ranks and GPUs."""
    nodes: list[NodeSpec] = []
    first = 0
    for host, slots, gpus in shares:
        count = slots or 1
        if first + count > MAX_RANKS:
            raise UsageError(f"that is more than {MAX_RANKS:,} ranks, which is the limit. Ask for fewer.")
        nodes.append(NodeSpec(host, list(range(first, first + count)), len(nodes), tuple(gpus)))
        first += count
    return nodes


def count_for(kind: str, devices: int, cpus: int, host: str) -> int:
    """Returns what --nproc-per-node gpu, xpu, cpu or auto comes to on a node."""
    if not devices and kind in ("gpu", "xpu"):
        raise UsageError(
            f"--nproc-per-node {kind} finds no {kind.upper()} on {host}. Give a number, or cpu or auto."
        )
    return cpus if kind == "cpu" or not devices else devices
