"""The messages with which a running job is watched, inspected and debugged."""

from typing import NamedTuple

from rankrun._wire.codec import message
from rankrun._wire.messages import Frame

THREAD_NAME = b"rankrun-link"  # of the thread that answers in a rank


@message
class Wait(NamedTuple):
    """An operation that a rank has begun, and that has not ended."""

    operation: str  # a collective's name, send, recv, new_group, or wait for an unknown request
    group: str  # torch's name for it
    members: list[list[int]]  # as the arguments of ranges
    number: int  # among the group's collectives, from 1; the tag of a send or recv
    peer: int | None = None  # the other end, or the root
    shape: str = ""  # its tensors, where all ranks must agree on them


@message
class Circle(NamedTuple):
    """Whom a blocked rank is connected to."""

    place: str  # where its default group met
    groups: list[list[list[int]]]  # the members of each gloo group, as the arguments of ranges
    connections: int | None  # how many of gloo's are still open, if that is known


@message
class Watch(NamedTuple):
    """Has the agents report ranks that are blocked, or that have stalled for this long."""

    stall_time: float
    tick: float  # the time between two looks at a rank's counters
    interval: float  # the shortest time between two reports of one rank


@message
class Probe(NamedTuple):
    round: int  # 0 if the agent asks on its own


@message
class Probed(NamedTuple):
    """What a rank waits for. With nothing but a rank, it takes back the last one."""

    rank: int
    round: int = 0
    waits: list[Wait] | None = None  # the oldest first
    entered: dict[str, int] | None = None  # by group: no fewer than the collectives that it has begun
    doubt: str = ""  # how it might still move by itself
    drained: bool = False  # none of its bytes are under way
    mark: list[int] | None = None  # changes if any of its threads runs, or any byte moves
    circle: Circle | None = None
    frames: list[Frame] | None = None  # of the thread that waits; only for the driver's rounds


@message
class Pulse(NamedTuple):
    """From an agent to its rank, which fills it in."""

    advanced: bool = False  # the main thread has run Python code since the last one
    call: str = ""  # the communication that the main thread is in


@message
class Stalled(NamedTuple):
    rank: int
    seconds: float  # 0 once it moves again
    call: str = ""


@message
class Patience(NamedTuple):
    """No stall counts for this long from now. Replaces the rank's last one."""

    rank: int
    seconds: float


@message
class LookNative(NamedTuple):
    """A Look for which py-spy may pause each rank, to read its native frames too."""


@message
class Usage(NamedTuple):
    """Asks every rank's agent for a rank's counters, or gives them."""

    rank: int | None = None
    state: str = ""
    processor: float = 0.0  # seconds used so far, its children's included
    memory: int = 0  # resident bytes, likewise
    clock: float = 0.0  # the node's


@message
class Debugger(NamedTuple):
    """A step in a debugger's dialogue with the terminal.

    From a rank: enter, write, read, step (it will be back), leave or quit.
    To a rank: granted, refused, line or end (of input).
    """

    rank: int
    event: str
    text: str = ""


# What may cross between nodes that each run their own rankrun.
STATUS_ONLY = (Watch, Probe, Probed, Stalled, Patience, Usage)
