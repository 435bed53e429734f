"""The messages with which rankrun's processes run a job.

One attempt at a job, as a node sees it:

    driver   Prepare         Start                                     Stop
    agent            Ready         Started, Output, ... Exited              Closed

Nothing of an attempt follows its Closed, and the next Prepare waits for it, so messages need no
attempt number.
"""

from typing import Any, NamedTuple

from rankrun._model.program import PreloadPlan, Program
from rankrun._wire.codec import Message as Message
from rankrun._wire.codec import message

# Parts of other messages


@message
class Environment(NamedTuple):
    """A rank's variables, from the weakest source to the strongest."""

    defaults: dict[str, str]
    inherit: str  # how much of the node's own environment counts: all, minimal or none
    forwarded: dict[str, str]
    envfile: str | None
    overrides: dict[str, str]
    gpus: list[int]  # the only ones to show, by their places among those that the above leaves visible


@message
class KeepLeftovers(NamedTuple):
    """What becomes of the processes that a node's ranks leave running, if the job succeeds."""

    run_id: str
    wait: float  # for them to end, before the job does
    mark: str | None  # a file in the log folder, which a node that shares the folder sees


@message
class LaterOutput(NamedTuple):
    """The driver's last word to an agent that stays with leftovers. It has done with these files."""

    logs: list[str | None]  # for each of the node's ranks


@message
class Left(NamedTuple):
    """Processes that go on after the job, and the agent that stays with them."""

    names: str
    folder: str | None  # of their output
    pid: int
    birth: str  # the agent's start time, in the kernel's ticks


@message
class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str


# From the driver to an agent


@message
class Prepare(NamedTuple):
    ranks: list[int]
    program: Program
    python: str
    cwd: str
    environment: Environment
    warmth: PreloadPlan
    keep: bool  # keep the template for a later attempt or job
    address: str  # where ports are reserved; empty for every interface
    ports: list[int]  # to reserve, with 0 for any; on rank 0's node the first is the store's
    terminals: list[int]  # columns for standard output and error; 0 asks for a pipe
    window: int  # bytes of output that may be under way to the driver
    stdin: str  # rank 0's standard input: inherit, relay or none
    notice: float = 0.0  # between SIGTERM and SIGKILL if the driver vanishes; 0 is SIGKILL at once
    restarts: bool = False  # another attempt follows if this one fails
    leftovers: KeepLeftovers | None = None  # without it they are ended


@message
class Start(NamedTuple):
    args: list[list[str]]  # for each of the node's ranks
    variables: list[dict[str, str]]  # likewise
    defaults: dict[str, str]


@message
class Stop(NamedTuple):
    """Signal what still runs, and kill it after the grace. Ends every attempt, a good one too."""

    signal: int
    grace: float
    passed_on: bool = False  # rankrun got this signal, perhaps with every other process of the job
    succeeded: bool = False  # the ranks are gone, and what they left may stay
    overdue: list[int] | None = None  # ranks that have had their grace already


@message
class Signal(NamedTuple):
    signal: int
    only_if_handled: bool = False


@message
class Release(NamedTuple):
    """Lets a rank that has failed or finished close its connections. None stands for all ranks."""

    rank: int | None


@message
class GetStack(NamedTuple):
    """Asks where each rank is. Force may resume or disturb a rank, so it is for a dying job."""

    force: bool


@message
class AskUnwinding(NamedTuple):
    """Asks each rank whether it is cleaning up after a failure."""


@message
class ToRank(NamedTuple):
    """Data and a payload for the entry function of every rank."""

    data: Any


@message
class Credit(NamedTuple):
    """The receiver has dealt with this many bytes of Output or Input."""

    size: int


@message
class Input(NamedTuple):
    """Its payload is for rank 0's standard input. An empty one is the end."""


@message
class Sync(NamedTuple):
    """Comes back after all that the ranks have printed so far."""


@message
class Attach(NamedTuple):
    """To a kept agent, with the driver's standard input and a pipe to close when the job is cleaned up."""

    keep_warm: float


# From an agent to the driver


@message
class Ready(NamedTuple):
    ports: list[int]
    note: str  # why less was preloaded than planned


@message
class Notice(NamedTuple):
    """Words for the user. Nodes that send the same ones are heard once."""

    text: str


@message
class Refused(NamedTuple):
    """The node cannot start its ranks."""

    message: str


@message
class Started(NamedTuple):
    rank: int
    pid: int


@message
class Output(NamedTuple):
    rank: int
    stream: int  # 1 or 2


@message
class Exited(NamedTuple):
    rank: int
    code: int | None
    signal: int | None
    stderr: str = ""  # its last words, if it did not end well
    frames: list[Frame] | None = None  # where a fatal signal met it
    out_of_memory: bool = False


@message
class Signalled(NamedTuple):
    """The agent itself got a signal, as when a scheduler signals all of a job's processes."""

    signal: int


@message
class Closed(NamedTuple):
    survivors: list[int]  # processes that even SIGKILL did not end
    left: Left | None = None  # with these, the agent takes no further attempt


# From a rank, through its agent, to the driver


@message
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


@message
class Done(NamedTuple):
    """The rank's program and its exit work are over. Its process may yet end badly."""

    rank: int
    code: int
    returned: bool  # it ran to its end, without sys.exit


@message
class Joining(NamedTuple):
    """The rank has begun, or has finished, meeting all the others at the job's store."""

    rank: int
    finished: bool


@message
class Stack(NamedTuple):
    rank: int
    state: str  # answered, stopped, busy (holds the GIL), silent or foreign (not a Python rank)
    frames: list[Frame]  # of the main thread, outermost first
    handling: Failed | None = None  # the exception that the main thread is dealing with


@message
class Unwinding(NamedTuple):
    """What a peer's failure does to a rank whose program still runs."""

    rank: int
    # unwinding: it is handling an exception, or in its exit handlers. In a gloo group it may also be
    # guarded: inside a try or a with; or handles: it has a handler for SIGTERM, which the error would bypass.
    state: str = ""


@message
class FromRank(NamedTuple):
    """Data and a payload from a rank's entry function."""

    rank: int
    data: Any


# Between an agent and its template or ranks


@message
class Preload(NamedTuple):
    warmth: PreloadPlan
    program: Program
    cwd: str
    lasting: bool = False  # it will be reviewed, and must remember what it depends on


@message
class Preloaded(NamedTuple):
    steps: int  # how many were done and left the template fit to fork
    problem: str


@message
class Review(NamedTuple):
    """Asks a kept template whether a new one would be any different. The answer is a Preloaded."""

    program: Program
    cwd: str
    env: dict[str, str]  # which it takes on, if it is still fit


@message
class Fork(NamedTuple):
    """Comes with one control socket for each rank, or for a branch: another template."""

    last: bool
    branch: bool = False
    standby: bool = False  # the next fork is a restart, which must be quick and may be days away


@message
class Forked(NamedTuple):
    pids: list[int]
    error: str


@message
class Streams(NamedTuple):
    """Comes with a rank's three standard streams and, for rank 0, the socket of the job's port."""


@message
class RunProgram(NamedTuple):
    rank: int
    program: Program
    cwd: str
    variables: dict[str, str]
    agent: int
