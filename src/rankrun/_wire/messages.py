"""The messages between a driver and its agents, with those of rank_messages.py that pass through.

One attempt at a job, as a node sees it:

    driver   Prepare         Start                                     Stop
    agent            Ready         Started, Output, ... Exited              Closed

Nothing of an attempt follows its Closed, and the next Prepare waits for it, so messages need no
attempt number.
"""

from typing import NamedTuple

from rankrun._model.frame import Frame
from rankrun._model.program import PreloadPlan, Program
from rankrun._wire import presence, rank_messages
from rankrun._wire.codec import DOWN, UP, digest, message
from rankrun._wire.codec import Message as Message
from rankrun._wire.rank_messages import AskUnwinding as AskUnwinding
from rankrun._wire.rank_messages import Done as Done
from rankrun._wire.rank_messages import Failed as Failed
from rankrun._wire.rank_messages import FromRank as FromRank
from rankrun._wire.rank_messages import GetStack as GetStack
from rankrun._wire.rank_messages import Imported as Imported
from rankrun._wire.rank_messages import Installed as Installed
from rankrun._wire.rank_messages import Joining as Joining
from rankrun._wire.rank_messages import Refused as Refused
from rankrun._wire.rank_messages import Release as Release
from rankrun._wire.rank_messages import Stack as Stack
from rankrun._wire.rank_messages import ToRank as ToRank
from rankrun._wire.rank_messages import Unwinding as Unwinding
from rankrun._wire.runtime import Runtime


def protocol() -> str:
    """The digest that a driver and its agents must agree on. Each observer's messages have their own."""
    return digest(__name__, presence.__name__, rank_messages.__name__)


# Parts of other messages


class ObserverParts(NamedTuple):
    """The modules that an observer needs on a node."""

    messages: str
    agent: str = ""  # its `attach` is called with the RankProcess of each rank
    rank: str = ""  # its `serve` is called with the AgentLink, in each Python rank
    digest: str = ""  # of the messages


class KeepLeftovers(NamedTuple):
    """What becomes of the processes that a node's ranks leave running, if the job succeeds."""

    run_id: str
    wait: float  # for them to end, before the job does
    mark: str | None  # a file in the log folder, which a node that shares the folder sees


class Left(NamedTuple):
    """Processes that go on after the job, and the agent that stays with them."""

    names: str
    folder: str | None  # of their output
    pid: int
    birth: str  # the agent's start time, in the kernel's ticks


# From the driver to an agent


@message(DOWN)
class Prepare(NamedTuple):
    ranks: list[int]
    program: Program  # without its sys.path, which is the runtime's
    runtime: Runtime
    preload: PreloadPlan | None  # without it, ranks start cold
    keep: bool  # keep the template for a later attempt or job
    address: str  # where ports are reserved; empty for every interface
    ports: list[int]  # to reserve, with 0 for any; on rank 0's node the first is the store's
    terminals: list[int]  # columns for standard output and error; 0 asks for a pipe
    window: int  # bytes of output that may be under way to the driver
    stdin: str  # rank 0's standard input: inherit, relay or none
    observers: list[ObserverParts]
    notice: float = 0.0  # between SIGTERM and SIGKILL if the driver vanishes; 0 is SIGKILL at once
    restarts: bool = False  # another attempt follows if this one fails
    leftovers: KeepLeftovers | None = None  # without it they are ended
    authkey: str = ""  # as in RunProgram
    script_log: str = ""  # the only rank is a queue's job script, and was given this log

    @property
    def rank_parts(self) -> list[str]:
        return [parts.rank for parts in self.observers if parts.rank]


@message(DOWN)
class Start(NamedTuple):
    args: list[list[str]]  # for each of the node's ranks
    variables: list[dict[str, str]]  # likewise
    defaults: dict[str, str]
    unexported: list[dict[str, str]] = []  # noqa: RUF012  (for each rank, in place of its variables)


@message(DOWN, crosses=True)
class Stop(NamedTuple):
    """Signals what still runs, and kills it after the grace. It ends every attempt, a good one too."""

    signal: int
    grace: float
    passed_on: bool = False  # rankrun got this signal, perhaps with every other process of the job
    succeeded: bool = False  # the ranks are gone, and what they left may stay
    overdue: list[int] | None = None  # ranks that have had their grace already


@message(DOWN | UP, crosses=True)
class Signal(NamedTuple):
    signal: int
    only_if_handled: bool = False


@message(DOWN | UP)
class Credit(NamedTuple):
    """The receiver has dealt with this many bytes of Output or Input."""

    size: int


@message(DOWN, bulk=True)
class Input(NamedTuple):
    """Its payload is for rank 0's standard input. An empty one is the end."""


@message(DOWN | UP, bulk=True)
class Sync(NamedTuple):
    """Comes back after all that the ranks have printed so far."""


@message(DOWN)
class LaterOutput(NamedTuple):
    """The driver's last word to an agent that stays with leftovers. It has done with these files."""

    logs: list[str | None]  # for each of the node's ranks


@message(DOWN)
class FindProject(NamedTuple):
    """Asks whether the node sees the driver's own project folder. It comes between attempts."""

    root: str
    mark: str | None  # a file that was just made there
    identity: list[int]  # of the folder, if none could be made


@message(DOWN | UP, bulk=True)
class Cargo(NamedTuple):
    """Holds one of _shipping/messages.py, which only a job that ships has to load."""

    body: str


@message(DOWN | UP)
class Taken(NamedTuple):
    """The receiver has dealt with this many bytes of a file."""

    size: int


# From an agent to the driver


@message(UP)
class FoundProject(NamedTuple):
    mark: str | None  # of the question
    is_shared: bool
    has_folder: bool  # at that path


@message(UP, crosses=True)
class Ready(NamedTuple):
    ports: list[int]


@message(UP)
class NotPreloaded(NamedTuple):
    """One of a PreloadPlan's modules, or its `collect`, that would have left the template unfit to fork."""

    step: str
    problem: str  # such as "heavy.pool leaves threads running"; for `collect`, only the predicate
    culprits: dict[str, str] | None = None  # the parts of it that are at fault, such as files

    @property
    def text(self) -> str:
        return f"{self.step} was not preloaded: {self.problem}"


@message(UP)
class Notice(NamedTuple):
    """Words for the user. Nodes that send the same ones are heard once."""

    text: str


@message(UP, crosses=True)
class Started(NamedTuple):
    rank: int
    pid: int


@message(UP, bulk=True)
class Output(NamedTuple):
    rank: int
    stream: int  # 1 or 2


@message(UP, crosses=True)
class Exited(NamedTuple):
    rank: int
    code: int | None
    signal: int | None
    stderr: str = ""  # its last words, if it did not end well
    frames: list[Frame] | None = None  # where a fatal signal met it
    out_of_memory: bool = False
    memory: int = 0  # the most bytes that it had resident, if a signal ended it
    raised: Failed | None = None  # the exception of a Python behind a wrapper, which then ended of it


@message(UP, crosses=True)
class Signalled(NamedTuple):
    """The agent itself got a signal, as when a scheduler signals all of a job's processes."""

    signal: int


@message(UP, bulk=True, crosses=True)
class Closed(NamedTuple):
    survivors: list[int]  # processes that even SIGKILL did not end
    left: Left | None = None  # with these, the agent takes no further attempt


@message(UP, crosses=True)
class Expired(NamedTuple):
    """A joined node's own --timeout has run out."""
