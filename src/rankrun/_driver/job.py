"""A running job, as the thread that started it sees it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from rankrun._base.errors import working_folder
from rankrun._driver import wording
from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.clock import Clock
from rankrun._driver.context import JobContext
from rankrun._driver.evidence import Blame
from rankrun._driver.gathering import LaunchedNodes
from rankrun._driver.observing import JobEnded, JobFacts, JobView, Runner, Subscriptions
from rankrun._driver.output.console import Console
from rankrun._driver.output.disk import Disk
from rankrun._driver.output.logs import Logs
from rankrun._driver.restarts import RestartLoop
from rankrun._driver.spec import JobSpec, Outcome, RankEvent
from rankrun._driver.verdict import Ending
from rankrun._model.report import Cause
from rankrun._records.run_id import new_run_id
from rankrun._wire.codec import Message, decode, encode
from rankrun._wire.loop import Loop
from rankrun._wire.messages import FromRank, NotPreloaded

_WAKE = 0.5  # a signal that another thread received is handled only when the main one wakes
_KILL_TIME = 5.0
_DISK_TIME = 5.0  # that a stalled disk is waited for once the job is to stop
_LAST_DISK_TIME = 1.0


class Job:
    """Its public methods may be called from any thread but the driver's, and from signal handlers."""

    def __init__(self, loop: Loop, agents: AgentPool, spec: JobSpec) -> None:
        options, plan = spec.options, spec.plan
        cwd = spec.cwd or working_folder()
        self._loop = loop
        self._events: SimpleQueue[tuple[FromRank, int, bytes] | None] = SimpleQueue()
        self._ended = threading.Event()
        self._outcome: Outcome | BaseException | None = None
        self._running = True
        self._make_runner: Callable[[JobContext, Callable[[Outcome], object]], Runner] = _launching
        self._runner: Runner
        self._early: list[Callable[[], object]] | None = []  # what was asked before the logs were open
        self._cut_short = Ending("timeout", 124, [])  # if what is left to write is given up
        self._listener = None
        if plan.rendezvous:
            from rankrun._driver.join.roles import choose_role

            plan, self._make_runner, self._listener = choose_role(plan)
        self.run_id = new_run_id()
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
        environ = dict(os.environ if spec.environ is None else spec.environ)
        self.not_preloaded: list[NotPreloaded] = []
        self._disks = (logs.disk, state_disk)
        self._context = JobContext(
            loop, agents, spec, options, plan, self.run_id, cwd, environ, console, logs, state_disk,
            Clock(loop), Subscriptions(), lambda *said: self._events.put(said), [],
            self.not_preloaded,
        )  # fmt: skip

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def begin(self) -> None:
        self.limit(self._context.options.timeout)
        self._loop.post(self._open)

    def next(self) -> RankEvent | None:
        """What an entry function says next; None once the job has ended."""
        try:
            while True:
                try:
                    event = self._events.get(timeout=_WAKE)
                except Empty:
                    continue
                if event is None:
                    self._events.put(None)
                    return None
                said, attempt, payload = event
                return RankEvent(said.rank, attempt, decode(said.body.encode()), payload)
        except BaseException as error:
            self._unwind(error)
            raise

    def wait(self) -> Outcome:
        while self.next():
            pass
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def tell(self, body: Message, payload: bytes = b"") -> None:
        data = encode(body).decode()

        def tell() -> None:
            if self._runner.members:
                self._runner.members.tell(data, payload)
            else:
                self._context.untold.append((data, payload))

        self._post(tell)

    def sync(self) -> None:
        """Returns when all that the ranks have printed so far has been dealt with."""
        self._await(lambda done: self._view.sync(done) if self._early is None else done())

    def limit(self, seconds: float | None) -> None:
        """Time the job out so many seconds from now."""
        clock = self._context.clock

        def set_alarm() -> None:
            if self._running:
                clock.set_alarm(self._expire, None if seconds is None else clock.now() + seconds)

        self._loop.post(set_alarm)

    def signal(self, number: int) -> None:
        """This process got a signal that is meant for the job."""
        self._post(lambda: self._runner.signal(number))
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._hurry(number)

    def interrupt(self, number: int) -> None:
        """End the job with this signal, whatever it would otherwise mean."""
        self._post(lambda: self._runner.interrupt(number))
        self._hurry(number)

    def stop(self) -> None:
        """End the ranks now, and blame nobody."""
        grace = self._context.options.grace_after_failure
        self._post(lambda: self._runner.interrupt(signal.SIGTERM, grace))

    def kill(self) -> None:
        self._post(lambda: self._runner.kill())
        self._hurry(signal.SIGINT, _LAST_DISK_TIME)

    def freeze(self, frozen: bool) -> None:
        """For Ctrl-Z. Returns when the ranks have been told."""

        def tell_all(done: Callable[[], object]) -> None:
            if self._early is None:
                self._runner.freeze(frozen)
            (self._context.clock.pause if frozen else self._context.clock.resume)()
            for link in self._context.agents.links:
                (link.suspend if frozen else link.resume)()
            done()

        self._await(tell_all)

    def abandon(self, error: BaseException) -> None:
        """The driver's loop has died of this error."""
        if not self.ended:
            self._context.logs.settle()
            self._context.logs.close(ok=False)
            self._context.logs.disk.close(_LAST_DISK_TIME)
            self._end(error)

    def _open(self) -> None:
        context, rendezvous = self._context, self._context.plan.rendezvous
        if context.spec.keep_logs:
            name, follows = (
                f"{rendezvous.port} {rendezvous.name}" if rendezvous else "",
                bool(rendezvous and not self._listener),
            )
            context.logs.open(context.options.log_dir, self.run_id, meeting=name, follows=follows)
        context.logs.disk.when_done(self._begin)

    def _begin(self) -> None:
        context = self._context
        if context.logs.refusal:
            context.logs.close(ok=False)
            return self._end(context.logs.refusal)
        context.spec.output.open(context.logs)
        context.agents.warn = context.note
        self._runner = self._make_runner(context, self._finish)
        facts = JobFacts(self.run_id, context.spec.program, context.options, context.logs.folder)
        self._view = JobView(
            facts, context.observers, self._runner,
            loop=self._loop, clock=context.clock, console=context.console, disk=context.state_disk,
        )  # fmt: skip
        for observer in context.spec.observers:
            observer.start(self._view)
        early, self._early = self._early or [], None
        self._runner.start()
        for action in early:
            self._do(action)

    def _post(self, action: Callable[[], object]) -> None:
        self._loop.post(partial(self._do, action))

    def _do(self, action: Callable[[], object]) -> None:
        if self._early is not None:
            self._early.append(action)
        elif self._running:
            action()

    def _hurry(self, number: int, seconds: float = _DISK_TIME) -> None:
        self._loop.post(partial(self._lose_patience, Ending("interrupted", 128 + number, []), seconds))

    def _lose_patience(self, ending: Ending, seconds: float) -> None:
        self._cut_short = ending
        self._context.console.give_up_if_stalled()
        for disk in self._disks:
            disk.give_up_if_stalled(seconds)

    def _await(self, action: Callable[[Callable[[], object]], object]) -> None:
        done: SimpleQueue[None] = SimpleQueue()
        self._loop.post(lambda: action(lambda: done.put(None)) if self._running else done.put(None))
        while not self.ended:
            try:
                return done.get(timeout=_WAKE)
            except Empty:
                continue

    def _unwind(self, error: BaseException) -> None:
        """The caller was interrupted. The ranks get their grace, unless it is interrupted again."""
        try:
            if isinstance(error, KeyboardInterrupt):
                self.signal(signal.SIGINT)
            else:
                self.stop()
                self._hurry(signal.SIGTERM)
            while not self._ended.wait(_WAKE):
                pass
        except BaseException:
            self.kill()
            self._ended.wait(_KILL_TIME)

    def _expire(self) -> None:
        self._do(lambda: self._runner.expire())
        self._lose_patience(Ending("timeout", 124, []), _DISK_TIME)

    def _reader_gone(self) -> None:
        grace = self._context.options.grace_after_failure
        self._do(lambda: self._runner.interrupt(signal.SIGPIPE, grace))

    def _finish(self, outcome: Outcome) -> None:
        """The ranks have ended. Whether the job has succeeded is known once their output is written."""
        self._running = False
        console, logs = self._context.console, self._context.logs
        self._context.observers.publish(JobEnded())
        logs.settle()
        outcome = self._announce(outcome)
        logs.disk.when_done(lambda: console.when_flushed(partial(self._report, outcome)))

    def _announce(self, outcome: Outcome) -> Outcome:
        context = self._context
        if outcome.text and context.logs.folder and any(rank.log for rank in outcome.report.ranks):
            gap = " " if outcome.text.endswith(".") else "\n\n"
            outcome = outcome._replace(text=f"{outcome.text}{gap}Logs: {context.logs.folder}")
        context.console.end_lines(words_follow=bool(outcome.text))
        if outcome.text and context.spec.prints_failure and outcome.report.exit_code != 128 + signal.SIGPIPE:
            context.console.note(outcome.text)
        return outcome

    def _report(self, outcome: Outcome) -> None:
        console, logs, report = self._context.console, self._context.logs, outcome.report
        losses = [f"could not write to standard output ({console.error})."] * bool(
            console.error
        ) + logs.losses
        causes = [Cause([], os.uname().nodename, loss, "", "output") for loss in losses]
        if report.status != "ok":
            report = replace(report, causes=report.causes + causes)
        elif causes or console.given_up or logs.disk.given_up:
            ending = Ending("failed", 1, list(map(Blame, causes))) if causes else self._cut_short
            report = replace(report, status=ending.status, exit_code=ending.exit_code, causes=causes)
            closing = "The ranks succeeded, but their output is not whole."
            text = wording.failure_text(ending, report.ranks, self._context.clock.now(), closing)
            outcome = self._announce(outcome._replace(report=report, text=text, blames=ending.blames))
        outcome = outcome._replace(report=logs.finish(report))
        logs.disk.when_done(lambda: self._context.state_disk.when_done(partial(self._leave, outcome)))

    def _leave(self, outcome: Outcome) -> None:
        console, logs = self._context.console, self._context.logs
        if logs.disk.given_up:
            self._context.note(
                f"{logs.folder or 'the log folder'} does not answer, so the logs are not whole."
            )

        def end() -> None:
            self._end(outcome._replace(reader_gone=console.reader_gone))

        self._loop.post(partial(console.when_flushed, end))  # after what the disk's thread had to say

    def _end(self, outcome: Outcome | BaseException) -> None:
        self._running, self._outcome = False, outcome
        if self._listener and self._early is not None:
            self._listener.close()
        self._context.console.close()
        for disk in self._disks:
            disk.close()
        self._context.clock.clear()
        self._ended.set()
        self._events.put(None)


def _launching(context: JobContext, done: Callable[[Outcome], object]) -> Runner:
    return RestartLoop(context, done, LaunchedNodes(context))
