"""A running job, as the thread that started it sees it."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from rankrun._driver.clock import Clock
from rankrun._driver.console import Console
from rankrun._driver.fleet import Fleet
from rankrun._driver.logs import Logs, new_run_id
from rankrun._driver.series import Series
from rankrun._driver.setting import Setting
from rankrun._driver.work import Outcome, Work
from rankrun._errors import UsageError, working_folder
from rankrun._plan.options import Options
from rankrun._plan.plan import Plan
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Said

_WAKE = 0.5  # a signal that another thread received is handled only when the main one wakes
_KILL_TIME = 5.0


class Conductor(Protocol):
    """Sees a job through, on the driver's thread."""

    def start(self) -> None: ...
    def signal(self, number: int) -> None: ...
    def interrupt(self, number: int, grace: float | None = None) -> None: ...
    def kill(self) -> None: ...
    def expire(self) -> None: ...
    def freeze(self, frozen: bool) -> None: ...
    def tell(self, data: object, payload: bytes) -> None: ...
    def sync(self, done: Callable[[], object]) -> None: ...


class Job:
    """Its public methods may be called from any thread but the driver's, and from signal handlers."""

    def __init__(self, loop: Loop, fleet: Fleet, work: Work, options: Options, plan: Plan) -> None:
        cwd = work.cwd or working_folder()
        self._loop = loop
        self._events: SimpleQueue[tuple[Said, bytes] | None] = SimpleQueue()
        self._ended = threading.Event()
        self._outcome: Outcome | BaseException | None = None
        self._running = True
        conduct: Callable[[Setting, Callable[[Outcome], object]], Conductor] = Series
        door = None
        if plan.meeting:
            from rankrun._driver.join.meeting import take_part

            plan, conduct, door = take_part(plan)
        self.run_id = new_run_id()
        try:
            follows = bool(plan.meeting) and not door
            logs = Logs.open(options.log_dir, self.run_id, shared=follows) if work.logs else Logs()
        except UsageError:
            if door:
                door.close()
            raise
        console = Console(loop, alone=plan.world_size == 1, on_reader_gone=self._reader_gone)
        logs.warn = console.note
        if work.on_logs:
            work.on_logs(logs)
        environ = dict(os.environ if work.environ is None else work.environ)
        self.notes: list[str] = []
        self._setting = Setting(
            loop, fleet, work, options, plan, self.run_id, cwd, environ, console, logs, Clock(loop),
            lambda said, payload: self._events.put((said, payload)), self.notes,
        )  # fmt: skip
        self._conductor = conduct(self._setting, self._finish)

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def begin(self) -> None:
        self.limit(self._setting.options.timeout)
        self._post(self._begin)

    def next(self) -> tuple[Said, bytes] | None:
        """What an entry function says next; None once the job has ended."""
        try:
            while True:
                try:
                    event = self._events.get(timeout=_WAKE)
                except Empty:
                    continue
                if event is None:
                    self._events.put(None)
                return event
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

    def tell(self, data: object, payload: bytes = b"") -> None:
        self._post(partial(self._conductor.tell, data, payload))

    def sync(self) -> None:
        """Returns when all that the ranks have printed so far has been dealt with."""
        self._await(self._conductor.sync)

    def limit(self, seconds: float | None) -> None:
        """Time the job out so many seconds from now."""
        clock = self._setting.clock
        self._post(lambda: clock.set_alarm(self._expire, None if seconds is None else clock.now() + seconds))

    def signal(self, number: int) -> None:
        """This process got a signal that is meant for the job."""
        self._post(partial(self._conductor.signal, number))
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._loop.post(self._setting.console.lose_patience)

    def interrupt(self, number: int) -> None:
        """End the job with this signal, whatever it would otherwise mean."""
        self._post(partial(self._conductor.interrupt, number))
        self._loop.post(self._setting.console.lose_patience)

    def stop(self) -> None:
        """End the ranks now, and blame nobody."""
        grace = self._setting.options.grace_after_failure
        self._post(partial(self._conductor.interrupt, signal.SIGTERM, grace))

    def kill(self) -> None:
        self._post(self._conductor.kill)
        self._loop.post(self._setting.console.lose_patience)

    def freeze(self, frozen: bool) -> None:
        """For Ctrl-Z. Returns when the ranks have been told."""

        def tell_all(done: Callable[[], object]) -> None:
            self._conductor.freeze(frozen)
            (self._setting.clock.pause if frozen else self._setting.clock.resume)()
            for link in self._setting.fleet.links:
                (link.suspend if frozen else link.resume)()
            done()

        self._await(tell_all)

    def abandon(self, error: BaseException) -> None:
        """The driver's loop has died of this error."""
        if not self.ended:
            self._setting.console.abandon()
            self._setting.logs.close()
            self._end(error)

    def _begin(self) -> None:
        self._setting.fleet.warn = self._setting.note
        self._conductor.start()

    def _post(self, action: Callable[[], object]) -> None:
        self._loop.post(lambda: self._running and action())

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
                self._loop.post(self._setting.console.lose_patience)
            while not self._ended.wait(_WAKE):
                pass
        except BaseException:
            self.kill()
            self._ended.wait(_KILL_TIME)

    def _expire(self) -> None:
        self._setting.console.lose_patience()
        if self._running:
            self._conductor.expire()

    def _reader_gone(self) -> None:
        if self._running:
            self._conductor.interrupt(signal.SIGPIPE, self._setting.options.grace_after_failure)

    def _finish(self, outcome: Outcome) -> None:
        self._running = False
        setting = self._setting
        if outcome.text and setting.logs.folder and any(rank.log for rank in outcome.report.ranks):
            gap = " " if outcome.text.endswith(".") else "\n\n"
            outcome = outcome._replace(text=f"{outcome.text}{gap}Logs: {setting.logs.folder}")
        setting.logs.finish(outcome.report)
        setting.console.end_lines(words_follow=bool(outcome.text))
        if outcome.text and setting.work.prints_failure and outcome.report.exit_code != 128 + signal.SIGPIPE:
            setting.console.note(outcome.text)
        setting.console.close(lambda: self._end(outcome._replace(reader_gone=setting.console.reader_gone)))

    def _end(self, outcome: Outcome | BaseException) -> None:
        self._running, self._outcome = False, outcome
        self._setting.clock.clear()
        self._ended.set()
        self._events.put(None)
