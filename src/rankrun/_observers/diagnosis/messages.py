"""How agents and ranks tell the driver who has stopped moving, and what each waits for."""

from typing import NamedTuple

from rankrun._model.frame import Frame
from rankrun._wire.codec import ASIDE, DOWN, UP, message
from rankrun._wire.rank_messages import Failed

SOME_COLLECTIVE = "a collective"  # the call of a rank whose wait only a backend shows, and no frame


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


class CodeBlock(NamedTuple):
    """A loop or a branch that a call lies in."""

    file: str
    line: int
    condition: str = ""  # the branch's; empty for a loop
    otherwise: bool = False  # it is the branch's `else`
    tests: str = ""  # "rank" if the condition mentions that, or "zero" if it compares some variable with 0
    round: int | None = None  # the value of the loop's variable, if that is a number and is known


class Numbers(NamedTuple):
    """The integers among a frame's variables. Only a loop's count gets further than the agent."""

    file: str
    line: int
    values: dict[str, int]


class Site(NamedTuple):
    """Where a collective was called."""

    frames: list[Frame]  # outermost first
    in_backward: bool = False  # on a GPU that is another thread, which has no frames
    blocks: list[CodeBlock] | None = None  # the agent fills them in


class Collective(NamedTuple):
    number: int  # in its group, from 1
    operation: str
    pending: bool
    site: int  # among the record's
    shape: str = ""  # of the rank's own tensors
    size: str = ""  # the part of that which must be equal on all ranks
    root: int | None = None  # if it is known
    overdue: bool = False  # it has outlasted torch's time-out


class GroupRecord(NamedTuple):
    """A rank's part in one group. Each backend of a group counts for itself."""

    name: str
    backend: str
    members: list[list[int]]  # as the arguments of ranges; empty once the group is destroyed
    begun: int
    collectives: list[Collective]  # a few around the first that is pending, or else the last
    raises: bool  # a wait ends in an exception when a member has gone
    may_give_up: bool = False  # so it does after a time-out that is short enough to be meant


class Wrapping(NamedTuple):
    """A model that a rank is giving to DistributedDataParallel."""

    members: list[list[int]]  # of its group
    size: str
    frames: list[Frame]


@message(DOWN, crosses=True)
class AskRecord(NamedTuple):
    round: int
    force: bool = False  # the job is ending, so the rank may be disturbed
    rank: int | None = None  # None stands for all ranks


@message(UP, crosses=True)
class Record(NamedTuple):
    """What a rank has done in its groups, and what it is doing now. Without groups it has only its rank."""

    rank: int
    round: int = 0  # 0 if it is the rank's last, which nobody asked for
    groups: list[GroupRecord] | None = None
    sites: list[Site] | None = None
    transfers: list[Wait] | None = None  # what it waits for besides collectives, such as a receive
    main: Site | None = None  # where its main thread is
    longest_gap: float | None = None  # between two of its collectives, in seconds
    handling: Failed | None = None  # the exception that the main thread is dealing with
    propagating: bool = False  # that is in a `finally`, or the like, and will be raised again
    unused: list[str] | None = None  # the parameters for whose gradients its DDP is still waiting
    wrapping: Wrapping | None = None
    numbers: list[Numbers] | None = None
    whole: list[str] | None = None  # the backends on which it has begun nothing in any other group
    aborting: bool = False  # an uncaught C++ exception is ending it
    call: str = ""  # the communication that its main thread is in
    left_after: dict[str, int] | None = None  # as in LastCounts, if it has destroyed its groups and runs on


@message(UP, crosses=True)
class LastCounts(NamedTuple):
    """A finishing rank's farewell. It tells whether a peer that waits was left, or has bytes yet to come."""

    rank: int
    entered: dict[str, int]  # by group: no fewer than the collectives that it has begun


@message(DOWN, crosses=True)
class Watch(NamedTuple):
    """Has the agents report ranks that are blocked, or that have stalled."""

    stall_time: float  # for a rank that waits for no other
    tick: float  # the time between two looks at a rank's counters
    interval: float  # the shortest time between two reports of one rank
    work_time: float  # between two looks at whether an idle rank's threads and children work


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
class Armed(NamedTuple):
    """From a rank to its agent: it will send its record before an uncaught C++ exception aborts it."""

    mark: int  # on the stack of a thread that is about to


@message(ASIDE)
class Pulse(NamedTuple):
    """From an agent to its rank, which fills it in."""

    advanced: bool = (
        False  # since the last one, the main thread has run Python code or a collective has ended
    )
    call: str = ""  # the communication that the main thread is in, or has run ahead of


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
