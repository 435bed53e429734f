"""Makes the parts of one job, starts them in order, and takes them down again.

    phase     begins with                          an order from the front door is
    OPENING   the job; the log folder is claimed   kept, since there is no runner yet
    RUNNING   the folder being there               carried out
    CLOSING   the runner's outcome                 dropped; only output is left to write
    ENDED     that being written or given up       dropped

A log folder that is refused, and a driver's loop that ends, lead straight to ENDED.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from enum import Enum
from functools import partial

from rankrun._base.errors import working_folder
from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.clock import Clock
from rankrun._driver.closing import DISK_TIME, OutputCloser
from rankrun._driver.context import JobContext
from rankrun._driver.gathering import LaunchedNodes
from rankrun._driver.imports import NOTE_FOR_TESTS, LostImportNote
from rankrun._driver.observing import JobEnded, JobFacts, JobView, Runner, Subscriptions
from rankrun._driver.output.console import Console
from rankrun._driver.output.disk import Disk
from rankrun._driver.output.logs import Logs
from rankrun._driver.recording import JobRecorder
from rankrun._driver.restarts import RestartLoop
from rankrun._driver.shipper import Shipper
from rankrun._driver.spec import JobSpec, Outcome
from rankrun._records.run_id import new_run_id
from rankrun._wire.loop import Callback, Loop
from rankrun._wire.messages import FromRank

JobPhase = Enum("JobPhase", "OPENING RUNNING CLOSING ENDED")


class Lifecycle:
    """Takes a job through its phases, on the driver's thread.

    It is made on the caller's, so that the job has that thread's variables, folder and notebook cell.
    """

    def __init__(
        self,
        loop: Loop,
        agents: AgentPool,
        spec: JobSpec,
        on_rank_event: Callable[[FromRank, int, bytes], object],
        on_end: Callable[[Outcome | BaseException], object],
    ) -> None:
        plan, cwd = spec.plan, spec.cwd or working_folder()
        self._phase, self._on_end = JobPhase.OPENING, on_end
        self._early_orders: list[Callable[[Runner], object]] = []
        self._make_runner: Callable[[JobContext, Callable[[Outcome], object]], Runner] = _launching
        self._listener = None  # a coordinator's, until its runner takes it over
        if plan.rendezvous:
            from rankrun._driver.join.roles import choose_role

            plan, self._make_runner, self._listener = choose_role(plan)
        with contextlib.ExitStack() as undo:  # there may be no thread left for one of these
            if self._listener:
                undo.callback(self._listener.close)
            logs = Logs(loop, lambda text: console.note(text))
            undo.callback(logs.disk.close)
            state_disk = Disk(loop)
            undo.callback(state_disk.close)
            console = Console(
                loop, alone=plan.world_size == 1, on_reader_gone=self._reader_gone, on_error=logs.keep_whole
            )
            undo.pop_all()
        self.context = JobContext(
            loop=loop,
            agents=agents,
            spec=spec,
            options=spec.options,
            plan=plan,
            run_id=(run_id := spec.run_id or new_run_id()),
            cwd=cwd,
            environ=(environ := dict(os.environ if spec.environ is None else spec.environ)),
            console=console,
            logs=logs,
            state_disk=state_disk,
            clock=Clock(loop),
            observers=Subscriptions(),
            on_rank_event=on_rank_event,
            untold=[],
            lost_import=NOTE_FOR_TESTS if spec.is_test else LostImportNote(),
            not_preloaded=[],
            shipper=(shipper := Shipper()),
            recorder=JobRecorder(spec, run_id, cwd, environ, state_disk),
        )
        shipper.serve(self.context)
        self.closer = OutputCloser(self.context, shipper)
        if spec.fetches:
            from rankrun._driver.fetching import FetchRunner

            self._make_runner = partial(FetchRunner, shipper)

    def open(self) -> None:
        context, rendezvous = self.context, self.context.plan.rendezvous
        if context.spec.keep_logs:
            meeting = f"{rendezvous.port} {rendezvous.name}" if rendezvous else ""
            follows = bool(rendezvous and not self._listener)
            context.logs.open(context.options.log_dir, context.run_id, meeting=meeting, follows=follows)
        context.logs.disk.when_done(self._run)

    def order(self, action: Callable[[Runner], object]) -> None:
        if self._phase is JobPhase.OPENING:
            self._early_orders.append(action)
        elif self._phase is JobPhase.RUNNING:
            action(self._runner)

    def tell(self, body: str, payload: bytes) -> None:
        def tell(runner: Runner) -> None:
            if runner.members:
                runner.members.tell(body, payload)
            else:
                self.context.untold.append((body, payload))

        self.order(tell)

    def sync(self, done: Callback) -> None:
        if self._phase is JobPhase.RUNNING:
            self._view.sync(done)
        else:
            done()

    def limit(self, seconds: float | None) -> None:
        clock = self.context.clock
        if self._phase in (JobPhase.OPENING, JobPhase.RUNNING):
            clock.set_alarm(self._expire, None if seconds is None else clock.now() + seconds)

    def freeze(self, frozen: bool, done: Callback) -> None:
        if self._phase is JobPhase.RUNNING:
            self._runner.freeze(frozen)
        if self._phase in (JobPhase.OPENING, JobPhase.RUNNING):
            (self.context.clock.pause if frozen else self.context.clock.resume)()
            for link in self.context.agents.links:
                (link.suspend if frozen else link.resume)()
        self.context.agents.flush(done)

    def abandon(self, error: BaseException) -> None:
        if self._phase is not JobPhase.ENDED:
            self.closer.abandon()
            self._end(error)

    def _run(self) -> None:
        context = self.context
        if context.logs.refusal:
            context.logs.close(ok=False)
            return self._end(context.logs.refusal)
        context.spec.output.open(context.logs)
        context.agents.warn = context.note
        self._runner: Runner = self._make_runner(context, self._close)
        facts = JobFacts(
            context.run_id, context.spec.program, context.options, context.logs.folder, context.cwd
        )
        self._view: JobView = JobView(
            facts, context.observers, self._runner,
            loop=context.loop, clock=context.clock, console=context.console, disk=context.state_disk,
        )  # fmt: skip
        for observer in context.spec.active_observers:
            observer.start(self._view)
        self._phase, self._listener = JobPhase.RUNNING, None
        context.recorder.begin(is_listed=bool(context.logs.folder))
        self._runner.start()
        while self._early_orders:
            self.order(self._early_orders.pop(0))

    def _expire(self) -> None:
        self.order(lambda runner: runner.expire())
        self.closer.hurry("timeout", 124, DISK_TIME)

    def _reader_gone(self) -> None:
        self.order(lambda runner: runner.interrupt(signal.SIGPIPE, self.context.options.grace_after_failure))

    def _close(self, outcome: Outcome) -> None:
        self._phase = JobPhase.CLOSING
        self.context.observers.publish(JobEnded())
        self.closer.finish(outcome, self._end)

    def _end(self, outcome: Outcome | BaseException) -> None:
        self._phase = JobPhase.ENDED
        if self._listener:
            self._listener.close()
        self.closer.end_threads()
        self.context.clock.clear()
        self._on_end(outcome)


def _launching(context: JobContext, done: Callable[[Outcome], object]) -> Runner:
    return RestartLoop(context, done, LaunchedNodes(context))
