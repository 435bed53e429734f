"""What all parts of one running job share."""

from collections.abc import Callable
from typing import NamedTuple

from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.clock import Clock
from rankrun._driver.output.console import Console
from rankrun._driver.output.disk import Disk
from rankrun._driver.output.logs import Logs
from rankrun._driver.spec import JobSpec
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._wire.loop import Loop
from rankrun._wire.messages import FromRank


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
    on_said: Callable[[FromRank, bytes], object]
    notes: list[str]  # why less was preloaded than planned

    def note(self, text: str) -> None:
        self.console.note(text if text.startswith("rankrun:") else f"rankrun: {text}")
