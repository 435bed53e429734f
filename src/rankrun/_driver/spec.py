"""What a front door gives the driver, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rankrun._model.program import PreloadPlan, Program
from rankrun._model.ranks import RankSpec

if TYPE_CHECKING:
    from rankrun._driver.evidence import Blame
    from rankrun._driver.observing import Observer
    from rankrun._driver.output.logs import Logs
    from rankrun._model.report import Report


class JobSpec(NamedTuple):
    """Its functions are called on the driver's thread."""

    program: Program
    warmth: PreloadPlan
    observers: "Sequence[Observer]"
    keep: bool = False  # the template, for the session's next job
    tell: tuple[Any, bytes] | None = None  # what each rank's entry function hears first, at every attempt
    # Takes (rank, stream, bytes) as printed. Unless there is a view too, the console then shows nothing.
    sink: Callable[[int, int, bytes], object] | None = None
    # The prefix of a rank's lines on stream 1 or 2 of the console, or None to hide them.
    view: Callable[[RankSpec, int], str | None] | None = None
    # May change a rank's arguments and variables in place, at every attempt.
    adapt: Callable[[RankSpec, list[str], dict[str, str]], object] | None = None
    logs: bool = True
    must_return: bool = False  # a rank that exits with 0 inside its entry function has left early
    stdin: bool = False  # rank 0 gets this process's standard input
    on_logs: "Callable[[Logs], object] | None" = None  # learns the job's folder, before any rank starts
    # Takes a failed rank's traceback, which the rank itself does not print.
    on_traceback: Callable[[int, bytes], object] | None = None
    environ: Mapping[str, str] | None = None  # in place of this process's variables
    cwd: str | None = None
    notice: float = 0.0  # seconds of SIGTERM that ranks get even if this process is killed
    prints_failure: bool = False  # on standard error, after all output


class Outcome(NamedTuple):
    report: "Report"
    text: str  # the failure report; empty for a job that succeeded
    exception: bytes  # the first cause's, pickled, where it could be
    blames: "Sequence[Blame]" = ()  # the causes, for a front door that words the report in its own way
    reader_gone: bool = False  # the job was stopped because its output was closed
