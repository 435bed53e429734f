"""How agents and ranks tell the driver who has stopped moving, and what each waits for."""

from typing import NamedTuple

from rankrun._model.frame import Frame
from rankrun._wire.codec import ASIDE, DOWN, UP, message


class Wait(NamedTuple):
    """An operation that a rank has begun, and that has not ended."""

    operation: str  # a collective's name, send, recv, new_group, or wait for an unknown request
    group: str  # torch's name for it
    members: list[list[int]]  # as the arguments of ranges
    number: int  # among the group's collectives, from 1; the tag of a send or recv
    peer: int | None = None  # the other end, or the root
    shape: str = ""  # its tensors, where all ranks must agree on them


class Circle(NamedTuple):
    """Whom a blocked rank is connected to."""

    place: str  # where its default group met
    groups: list[list[list[int]]]  # the members of each gloo group, as the arguments of ranges
    connections: int | None  # how many of gloo's are still open, if that is known


@message(DOWN, crosses=True)
class Watch(NamedTuple):
    """Has the agents report ranks that are blocked, or that have stalled for this long."""

    stall_time: float
    tick: float  # the time between two looks at a rank's counters
    interval: float  # the shortest time between two reports of one rank


@message(DOWN, crosses=True)
class Probe(NamedTuple):
    round: int  # 0 if the agent asks on its own


@message(UP, crosses=True)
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


@message(ASIDE)
class Pulse(NamedTuple):
    """From an agent to its rank, which fills it in."""

    advanced: bool = False  # the main thread has run Python code since the last one
    call: str = ""  # the communication that the main thread is in


@message(UP, crosses=True)
class Stalled(NamedTuple):
    rank: int
    seconds: float  # 0 once it moves again
    call: str = ""


@message(UP, crosses=True)
class Patience(NamedTuple):
    """No stall counts for this long from now. Replaces the rank's last one."""

    rank: int
    seconds: float
