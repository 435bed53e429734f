"""The messages that a rank hears and sends.

They stand apart from the rest because each declaration takes 0.1 ms, in every rank that starts cold.
"""

from typing import NamedTuple

from rankrun._model.frame import Companion, Frame
from rankrun._model.program import Program
from rankrun._wire.codec import ASIDE, DOWN, UP, message

# From its agent, which opens with these two


@message(ASIDE)
class Streams(NamedTuple):
    """Comes with a rank's three standard streams and, for rank 0, the socket of the job's port."""


@message(ASIDE)
class RunProgram(NamedTuple):
    rank: int
    program: Program
    cwd: str
    variables: dict[str, str]
    agent: int
    parts: list[str]  # the observers' modules for a rank
    authkey: str = ""  # multiprocessing's, in hexadecimal
    unexported: dict[str, str] = {}  # noqa: RUF012  (variables that only rankrun's own code sees)


# From the driver, through its agent


@message(DOWN, crosses=True)
class Release(NamedTuple):
    """Lets a rank that has failed or finished close its connections. None stands for all ranks."""

    rank: int | None


@message(DOWN, crosses=True)
class GetStack(NamedTuple):
    """Asks where each rank is. Force may resume or disturb a rank, so it is for a dying job."""

    force: bool
    native: bool = False  # py-spy may pause each rank, to read its native frames too


@message(DOWN, crosses=True)
class AskUnwinding(NamedTuple):
    """Asks each rank whether it is cleaning up after a failure or, with a step, blocked despite SIGINT."""

    # mark: the signal has yet to come; look; free: if it is blocked; end: if it is stuck
    step: str = ""


@message(DOWN, crosses=True)
class AskLingering(NamedTuple):
    """Asks the ranks that have said that they linger to say so again."""


@message(DOWN, bulk=True)
class ToRank(NamedTuple):
    """A front door's message, and a payload, for the entry function of every rank."""

    body: str  # encoded, since the agent does not know its type


# To the driver, through its agent


@message(UP, crosses=True)
class Refused(NamedTuple):
    """The node cannot start its ranks."""

    message: str


@message(UP, crosses=True)
class Failed(NamedTuple):
    """The rank's program has failed. Its connections stay open until it is released.

    The payload is the pickled exception, if that can be had.
    """

    rank: int
    kind: str  # exception or exit
    code: int
    message: str
    traceback: str
    symptom: str = ""  # "lost" or "timeout" if this only shows that a peer went away or never came
    displaced: bool = False  # the symptom arose while the rank dealt with an exception of its own
    partners: list[list[int]] | None = None  # in the call that met the symptom, as the arguments of ranges


@message(UP)
class Installed(NamedTuple):
    """What a node's first rank has. torch's is None where that is not installed."""

    rank: int
    python: str
    torch: str | None


@message(UP, crosses=True)
class Done(NamedTuple):
    """The rank's program and its exit work are over. Its process may yet end badly.

    A script without torch sends none, since no peer can need it to stay. Its Exited tells the same.
    """

    rank: int
    code: int
    returned: bool  # it ran to its end, without sys.exit


@message(UP, crosses=True)
class Lingering(NamedTuple):
    """The main thread has come to its end, and Python waits for other threads or children.

    They may be doing the program's work, which the counters then show. The agent fills in the last two.
    """

    rank: int
    collectives: int  # begun so far
    printed: int = 0  # bytes
    processor: float = 0.0  # seconds used, its children's included


@message(UP, crosses=True)
class Joining(NamedTuple):
    """The rank has begun, or has finished, meeting all the others at the job's store."""

    rank: int
    finished: bool


@message(UP, crosses=True)
class Stack(NamedTuple):
    rank: int
    state: str  # answered, stopped, busy (holds the GIL), silent or foreign (not a Python rank)
    frames: list[Frame]  # of the main thread, outermost first
    handling: Failed | None = None  # the exception that the main thread is dealing with
    companions: list[Companion] | None = None  # where those are that the main thread may be waiting for


@message(UP, crosses=True)
class Unwinding(NamedTuple):
    """What a peer's failure does to a rank whose program still runs."""

    rank: int
    # unwinding: it is handling an exception, or in its exit handlers. In a gloo group it may also be
    # guarded: inside a try or a with; or handles: it has a handler for SIGTERM, which the error would bypass.
    # After a step: blocked, and can be freed; queued, behind NCCL; stuck, elsewhere; or has work, such as a
    # handler of its own, or a finally where it cannot be freed.
    state: str = ""


@message(UP, crosses=True)
class Imported(NamedTuple):
    """What a rank's program found loaded when it asked for it, or what the rank had to import itself.

    A rank sends one whenever it has news, so each adds to those before it.
    """

    rank: int
    found: list[str]  # top-level packages, and torch._dynamo
    module: str = ""  # the library that it imported itself, if any
    seconds: float = 0.0  # of CPU time, for that
    why: str = ""  # a clause with the line to change, such as "train.py:3 writes a file before it"
    passing: bool = False  # the next run will find it loaded


@message(UP)
class FromRank(NamedTuple):
    """An entry function's message, and a payload, for the front door."""

    rank: int
    body: str  # encoded, as in ToRank
