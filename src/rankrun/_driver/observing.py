"""How a feature takes part in a job without the driver knowing of it.

A front door puts an Observer in its JobSpec. When the job begins, before it has any nodes, the observer
gets a JobView and subscribes to the types of message that it needs. The four events below arrive in the
same way. All of this runs on the driver's thread, and none of it may block.
"""

from collections.abc import Callable, Hashable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from rankrun._driver.clock import Clock
from rankrun._driver.evidence import Blame, RankState
from rankrun._driver.node import Members
from rankrun._driver.output.console import Console
from rankrun._driver.output.disk import Disk
from rankrun._driver.verdict import Ending
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._model.report import Finding
from rankrun._wire.codec import Message, digest
from rankrun._wire.loop import Callback, Loop
from rankrun._wire.messages import ObserverParts

_MOST_FINDINGS = 20


class AttemptBegan(NamedTuple):
    """The view has new ranks, none of which has started."""

    number: int  # from 0


class Stopping(NamedTuple):
    """The ranks are about to get this signal from rankrun."""

    signal: int


class AttemptEnded(NamedTuple):
    """The ranks are gone. After this the view has none, until the next attempt begins."""


class JobEnded(NamedTuple):
    """The last event. The loop goes on to serve other jobs, so cancel timers and close descriptors."""


class Observer(NamedTuple):
    """One feature. Its parts for the nodes are named and not imported, since the driver runs none of them."""

    start: "Callable[[JobView], object]"
    messages: str = ""  # the module that declares its messages
    agent: str = ""  # a module with attach(rank: RankProcess), which each agent calls for each of its ranks
    rank: str = ""  # a module with serve(link: AgentLink), which each Python rank calls before its program
    is_insight: bool = False  # it is left out of tests, and with --no-insight
    option: str = ""  # it is left out unless this one is given
    needs_variables: bool = False  # it is left out where ranks are plain children, with no RANK

    def parts(self) -> ObserverParts:
        if self.messages:
            import_module(self.messages)
        return ObserverParts(self.messages, self.agent, self.rank, digest(self.messages))


class Reviewer(NamedTuple):
    """Gets each bad ending of an attempt while the ranks are still as they were."""

    revise: Callable[[Ending], Ending]  # it may come before `prepare` is done, if the job cannot wait
    prepare: Callable[[Ending, Callback], object] = lambda _, done: done()  # must call back within seconds
    settle: Callable[[Ending], Ending] = lambda ending: ending  # gets a good one too, once the ranks are gone


class Subscriptions:
    """The driver's side of all observers: what they listen to, and what they have asked of the job."""

    def __init__(self) -> None:
        self.handlers: dict[type, tuple[Callable[[Any], object], ...]] = {}
        self.signal_handlers: list[Callable[[int], bool]] = []
        self.reviewers: list[Reviewer] = []
        self.findings: dict[Hashable, Finding] = {}
        self.files: dict[str, Callable[[], bytes]] = {}  # what makes each, by its name in the log folder
        self.variables: dict[str, str] = {}  # for every rank
        self.may_restart = True
        self.cut_short_by = 0  # the signal because of which the program is ending early, but well

    def publish(self, message: Message) -> None:
        for handler in self.handlers.get(type(message), ()):
            if handler in self.handlers[type(message)]:  # an earlier one may have cancelled it
                handler(message)

    def take_signal(self, number: int) -> bool:
        return any(handler(number) for handler in self.signal_handlers)


class Runner(Protocol):
    """Sees a job through, on the driver's thread: a RestartLoop, or the Relay of a joined node."""

    decides: bool

    @property
    def members(self) -> Members | None:
        """Those of the running attempt."""

    @property
    def troubled(self) -> bool: ...

    def start(self) -> None: ...

    def signal(self, number: int) -> None:
        """Does what the signal means for a job, unless an observer takes it."""

    def interrupt(self, number: int, grace: float | None = None) -> None: ...

    def kill(self) -> None: ...

    def expire(self) -> None: ...

    def freeze(self, frozen: bool) -> None: ...

    def report(self, message: Message) -> None: ...

    def conclude(self, status: str, blames: list[Blame]) -> None: ...


class JobFacts(NamedTuple):
    run_id: str
    program: Program
    options: Options
    log_folder: str | None
    folder: str = ""  # in which the job was started


class JobView:
    """All that an observer may know of a job, and do to it."""

    def __init__(
        self,
        facts: JobFacts,
        subscriptions: Subscriptions,
        runner: Runner,
        *,
        loop: Loop,
        clock: Clock,
        console: Console,
        disk: Disk,
    ) -> None:
        self.run_id, self.program, self.options, self.log_folder, self.folder = facts
        self.decides = runner.decides  # False on a joined node, whose coordinator has the verdict
        self.loop = loop  # for timers and descriptors
        self.clock = clock  # the job's own time, which stands still while it is paused
        self.console = console
        self.disk = disk  # for file work, which must stay off the loop
        self._subscriptions, self._runner = subscriptions, runner

    @property
    def ranks(self) -> Mapping[int, RankState]:
        """Those of the running attempt: on a joined node only its own, and between attempts none."""
        return self._runner.members.ranks if self._runner.members else {}

    @property
    def troubled(self) -> bool:
        """Whether a failure or a stop is under way, or there is no attempt."""
        return self._runner.troubled

    @property
    def findings(self) -> list[Finding]:
        """Those so far, of all observers."""
        return list(self._subscriptions.findings.values())

    def subscribe(self, handlers: Mapping[type, Callable[[Any], object]]) -> Callback:
        """Gives each handler what is of its type, after the driver has had it. Returns what cancels that."""
        known = self._subscriptions.handlers

        def cancel() -> None:
            for kind, handler in handlers.items():
                known[kind] = tuple(other for other in known[kind] if other is not handler)

        for kind, handler in handlers.items():
            known[kind] = (*known.get(kind, ()), handler)
        return cancel

    def on_signal(self, handler: Callable[[int], bool]) -> None:
        """Tells the handler of each signal meant for the job. If it returns True, nothing else happens."""
        self._subscriptions.signal_handlers.append(handler)

    def review(self, reviewer: Reviewer) -> None:
        """Lets it change the status and causes that are reported. The ranks are stopped as they would be."""
        self._subscriptions.reviewers.append(reviewer)

    def send(self, message: Message) -> None:
        """Sends it down to the rank that its `rank` field names, or else to every rank."""
        if self._runner.members:
            self._runner.members.send(message)

    def set_variable(self, name: str, value: str) -> None:
        """Gives it to this rankrun's ranks that start from now on. A message may come after their program."""
        self._subscriptions.variables[name] = value

    def report(self, message: Message) -> None:
        """Sends it up to the observers of the rankrun that decides, as if one of this node's ranks had."""
        self._runner.report(message)

    def note(self, text: str) -> None:
        self.console.note(f"rankrun: {text}")

    def find(self, key: Hashable, finding: Finding, *, quietly: bool = False) -> None:
        """Notes it now, and again at the end and in the report. Only where the job `decides`.

        One with the key of an earlier one takes its place, with no new note.
        """
        known = self._subscriptions.findings
        if key not in known:
            if len(known) >= _MOST_FINDINGS:
                return
            if not quietly:
                self.note(finding.message)
        known[key] = finding

    def keep(self, name: str, make: Callable[[], bytes]) -> None:
        """Puts a file beside the report. `make` is called after JobEnded, on the disk's thread."""
        self._subscriptions.files[name] = make

    def sync(self, done: Callback) -> None:
        """Calls back when all that the ranks have printed so far has been dealt with."""
        if self._runner.members:
            self._runner.members.sync(done)
        else:
            done()

    def pause(self, paused: bool) -> None:
        """Stops the job's clock and leaves standard input alone, or undoes that."""
        (self.clock.pause if paused else self.clock.resume)()
        for node in self._runner.members.nodes if self._runner.members else ():
            node.pause_input(paused)

    def signal(self, number: int) -> None:
        """Acts as if this process had got the signal."""
        self._runner.signal(number)

    def interrupt(self, number: int, grace: float) -> None:
        """Ends the job with this signal, whatever it would otherwise mean."""
        self._runner.interrupt(number, grace)

    def kill(self) -> None:
        self._runner.kill()

    def conclude(self, status: str, blames: list[Blame]) -> None:
        """Ends the attempt with this status, unless it has one already. Only where the job `decides`."""
        self._runner.conclude(status, blames)

    def forbid_restarts(self) -> None:
        self._subscriptions.may_restart = False

    def count_as_interrupted(self, number: int) -> None:
        """Makes a good end count as an interruption by this signal, which the program heeded."""
        self._subscriptions.cut_short_by = number
