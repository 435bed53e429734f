"""Declares what a rankrun asks of one on another machine, and what comes back."""

from typing import Any, NamedTuple

from rankrun._wire.codec import ASIDE, message

GREETING = b"\n--- rankrun serves ---\n"  # whatever comes before it is the login's
SERVE = "--serve"


@message(ASIDE)
class Landed(NamedTuple):
    """From the rank that took the project. Its Landing is the payload, where paths are not led back."""


@message(ASIDE)
class Landing(NamedTuple):
    """Says how things are on that machine."""

    python: str
    package: str  # rankrun's folder
    folder: str
    words: list[str]  # with the project's paths leading into the copy
    variables: dict[str, str]


@message(ASIDE)
class Errand(NamedTuple):
    """The first message of a call. It travels as data, so its words and variables reach no process list.

    action    the words are
    command   any command line
    detach    a job's, which gets `key` as its id
    start     likewise, and the caller attends the job
    attend    none: the caller attends the job `key` again
    gather    none: what that job has left on its nodes is fetched, and its end is told
    """

    action: str
    words: list[str]
    key: str
    came_by: list[str]  # see _records/away.py
    folder: str = ""
    variables: dict[str, str] = {}  # noqa: RUF012
    terminal: bool = False  # the caller's standard output is one
    one_file: bool = False  # its two streams lead to the same place
    seen: list[int] = [0, 0]  # noqa: RUF012  (bytes of each stream that an earlier call has shown)
    commit: str | None = None  # of the caller's project, since its copy has no repository
    dirty: bool | None = None


@message(ASIDE)
class CtrlC(NamedTuple):
    """The caller's user has pressed it."""


@message(ASIDE)
class Printed(NamedTuple):
    """The payload is the command's output. With none, it is a sign of life."""

    stream: int


@message(ASIDE)
class JobBegan(NamedTuple):
    """The command has started or queued a job that will outlast it."""

    id: str
    kind: str
    command: str


@message(ASIDE)
class JobOver(NamedTuple):
    """The attended job has ended. The caller keeps this for `ps -a`, since that machine may go away."""

    listed: Any  # as `ps --json` has it


@message(ASIDE)
class Returned(NamedTuple):
    """The last message. The status of ssh or kubectl cannot tell a command's end from a cut."""

    status: int
