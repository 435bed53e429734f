"""What a front door gives the driver, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._model.program import PreloadPlan, Program
from rankrun._model.ranks import RankSpec
from rankrun._wire.codec import Message

if TYPE_CHECKING:
    from rankrun._driver.evidence import Blame
    from rankrun._driver.observing import Observer
    from rankrun._driver.output.logs import Logs
    from rankrun._model.report import Report
    from rankrun._shipping.waiting import WaitingCopy


class OutputSink:
    """Takes the ranks' output for a front door, and says what the console shows. This one changes nothing.

    Its methods run on the driver's thread and must not block, so file work goes to `logs.disk`.
    """

    captures = False  # it takes the console's place, so the ranks write to pipes and never to a terminal

    def open(self, logs: "Logs") -> None:
        """Learns the job's log folder, before any rank starts."""

    def begin(self, rank: RankSpec, variables: dict[str, str]) -> None:
        """Prepares for one rank, at every attempt.

        It may add variables that name its files, even from the disk's thread, which the rank waits for.
        """

    def prefix(self, rank: RankSpec, stream: int, usual: str) -> str | None:
        """Gives the start of each line of stream 1 or 2 on the console, or None to hide that stream."""
        return None if self.captures else usual

    def write(self, rank: int, stream: int, data: bytes) -> None:
        """Takes bytes as they were printed."""

    def traceback(self, rank: int, text: bytes) -> None:
        """Takes a failed rank's traceback, which the rank itself does not print."""


class RankCommand(NamedTuple):
    """What one rank is started with, beside that which all ranks of its node share."""

    args: list[str]
    variables: dict[str, str]


class JobSpec(NamedTuple):
    """The whole request for one job."""

    program: Program
    options: Options
    plan: Plan
    preload: PreloadPlan | None  # without it, ranks start cold
    observers: "Sequence[Observer]"
    output: OutputSink = OutputSink()
    # Gives a rank's own command, from the usual one. It runs on the driver's thread, at every attempt.
    adapt: Callable[[RankSpec, RankCommand], RankCommand] | None = None
    first_message: tuple[Message, bytes] | None = None  # each entry function hears it, at every attempt
    must_return: bool = False  # a rank that exits with 0 inside its entry function has left early
    outlives_ranks: bool = False  # the others go on after a rank's death, until one of them fails too
    keep_template: bool = False  # for the pool's next job
    keep_logs: bool = True
    stdin: bool = False  # rank 0 gets this process's standard input
    environ: Mapping[str, str] | None = None  # in place of this process's variables
    cwd: str | None = None
    notice: float = 0.0  # seconds of SIGTERM that ranks get even if this process is killed
    script_log: str = ""  # the only rank is a queue's job script with this log, and is to cancel its job
    prints_failure: bool = False  # on standard error, after all output
    why_cold: str = ""  # the front door's own reason for preloading nothing, beside those of _plan/cold.py
    run_id: str | None = None  # where it has to be known before the job begins
    command: Sequence[str] = ()  # the command line that asked for the job, if one did
    is_test: bool = False  # one of a test session's many jobs, which are not to repeat each other's advice
    needs_copy: bool = False  # a node's own folder will not do, though it has the very files
    fetches: "Sequence[WaitingCopy]" = ()  # with these no rank runs, and only their outputs come back
    as_children: bool = False  # the ranks get this process's variables as they are, and none of a rank's
    # Asked again and again, on the driver's thread, once only SIGTERM is left to do after a failure.
    may_stop: Callable[[], bool] = lambda: True

    @property
    def has_insight(self) -> bool:
        return self.options.insight and not self.is_test

    @property
    def active_observers(self) -> "list[Observer]":
        wanted = (one for one in self.observers if not one.option or getattr(self.options, one.option))
        wanted = (one for one in wanted if not (self.as_children and one.needs_variables))
        return [one for one in wanted if self.has_insight or not one.is_insight]


class RankEvent(NamedTuple):
    """What a rank's entry function has said, with AgentLink.say."""

    rank: int
    attempt: int  # from 0
    body: Message
    payload: bytes


class Outcome(NamedTuple):
    """How a job ended."""

    report: "Report"
    text: str  # the failure report; empty for a job that succeeded
    exception: bytes  # the first cause's, pickled, where it could be
    blames: "Sequence[Blame]" = ()  # the report's causes, with the words that `describe` needs
    reader_gone: bool = False  # the job was stopped because its output was closed
    fetched: Sequence[str] = ()  # the files that came back from the nodes

    def describe(self, seconds: float, closing: str = "", subject: str = "job") -> str:
        """Words the failure anew, for a front door that has changed the blames or has its own clock."""
        from rankrun._driver.verdict import Ending
        from rankrun._driver.wording import failure_text

        ending = Ending(self.report.status, self.report.exit_code, self.blames)
        return failure_text(ending, self.report.ranks, seconds, closing, subject)
