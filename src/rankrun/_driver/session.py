"""The driver's thread and its agents, which serve one job after another."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankrun._agent import resources
from rankrun._base.errors import StartError, UsageError, too_many_processes
from rankrun._driver.agent_pool import AgentPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._transport.table import is_all_local
from rankrun._wire.loop import Loop

if TYPE_CHECKING:
    from rankrun._driver.job import Job
    from rankrun._driver.spec import JobSpec


class Session:
    """A thread keeps the heartbeats going between jobs, and keeps Ctrl-C out of the driver's state."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._job: Job | None = None

    @property
    def busy(self) -> bool:
        return bool(self._job and not self._job.ended)

    def prestart(self, options: Options, plan: Plan) -> None:
        """Start a local agent now, so that it boots while the caller works out the rest."""
        if is_all_local(plan) and not self._thread:
            _check_size(plan.world_size)
            self._open(lambda: self._agents.reach(plan.via, [plan.nodes[0].host], options))

    def start(self, spec: "JobSpec") -> "Job":
        from rankrun._driver.job import Job

        if not (self._thread and self._thread.is_alive()):
            self._open(lambda: None)
        try:
            self._job = Job(self._loop, self._agents, spec)
        except StartError:
            raise
        except RuntimeError as error:  # no thread for its output
            raise StartError(too_many_processes(str(error))) from None
        self._job.begin()
        return self._job

    def close(self) -> None:
        """Returns when the agents, and all below them, are gone."""
        thread, self._thread = self._thread, None
        if thread:
            self._loop.post(self._loop.stop)
            thread.join()

    def _open(self, first: Callable[[], object]) -> None:
        loop = self._loop = Loop()
        agents = self._agents = AgentPool(loop)
        claim = threading.Lock()  # an interrupted start() leaves it open whether the thread will run
        thread = threading.Thread(
            target=self._serve, args=(loop, agents, claim), name="rankrun driver", daemon=True
        )
        try:
            first()
            thread.start()
            self._thread = thread
        except BaseException as error:
            if claim.acquire(False):
                agents.close()
                loop.close()
            else:
                loop.post(loop.stop)
                thread.join()
            if type(error) is RuntimeError:  # no thread
                raise StartError(too_many_processes(str(error))) from None
            raise

    def _serve(self, loop: Loop, agents: AgentPool, claim: "threading.Lock") -> None:
        if not claim.acquire(False):
            return
        ending: BaseException = RuntimeError("the launcher was closed while its job ran")
        try:
            loop.run()
        except BaseException as error:
            ending = error
        try:
            agents.close()
            loop.close()
        finally:
            if self._job:
                self._job.abandon(ending)

    def disown(self) -> None:
        if self._thread:
            self._agents.disown()
        self._thread = self._job = None


def _check_size(ranks: int) -> None:
    """The agent would refuse too, but only after a log had been made for each of a million ranks."""
    try:
        resources.check_limits(ranks, resources.descriptor_limit())
    except UsageError as error:
        raise StartError(str(error)) from None
