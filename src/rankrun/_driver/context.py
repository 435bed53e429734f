"""What all parts of the driver share during one job."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.clock import Clock
from rankrun._driver.imports import LostImportNote
from rankrun._driver.link import Link
from rankrun._driver.node import Members, NodeListener, Terms
from rankrun._driver.observing import AttemptBegan, Subscriptions
from rankrun._driver.output.console import Console
from rankrun._driver.output.disk import Disk
from rankrun._driver.output.logs import Logs
from rankrun._driver.recording import JobRecorder
from rankrun._driver.spec import JobSpec
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._wire.loop import Callback, Loop
from rankrun._wire.messages import FromRank, NotPreloaded
from rankrun._wire.runtime import ProjectCopy


class Shipping(Protocol):
    """Has the project on the nodes for each attempt, and its outputs back after the job. See shipper.py."""

    copies: dict[Link, ProjectCopy]  # of the nodes that run in one

    def supply(self, links: Sequence[Link], done: Callable[[Mapping[Link, str]], object]) -> None:
        """Calls back when all of these nodes have the project, or with a clause for each that cannot."""

    def cancel(self) -> list[Link]:
        """Stops supplying, and gives the nodes that were not done."""

    def after_return(self, action: Callback, busy: Link | None = None) -> None:
        """Acts once what the ranks wrote is back. On the `busy` node, other processes may go on writing."""


class JobContext(NamedTuple):
    loop: Loop
    agents: AgentPool
    spec: JobSpec
    options: Options
    plan: Plan
    run_id: str
    cwd: str
    environ: dict[str, str]
    console: Console
    logs: Logs
    state_disk: Disk  # for the registry, which a stalled --log-dir is not to hold up
    clock: Clock
    observers: Subscriptions
    on_rank_event: Callable[[FromRank, int, bytes], object]  # with the attempt's number
    untold: list[tuple[str, bytes]]  # what the front door told the ranks while there were none
    lost_import: LostImportNote
    not_preloaded: list[NotPreloaded]
    shipper: Shipping
    recorder: JobRecorder

    def note(self, text: str) -> None:
        self.console.note(f"rankrun: {text}")

    def begin_attempt(self, members: Members, terms: Terms, listener: NodeListener) -> None:
        self.observers.publish(AttemptBegan(terms.attempt))
        members.prepare(terms, listener)
        while self.untold:
            members.tell(*self.untold.pop(0))
        self.logs.begin(
            terms.attempt,
            [rank for node in members.nodes if not node.link.is_relay for rank in node.spec.ranks],
        )

    def retire_attempt(self, number: int, ranks: list[int]) -> None:
        """Makes room for the next attempt's output."""
        self.console.end_attempt()
        self.logs.retire(number, ranks)
