"""The handle by which a front door follows and steers a running job.

The job's state belongs to the driver's thread. Each method here posts its request to that thread, and at
most waits for an answer, so a Ctrl-C or a signal handler can never leave that state half changed.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from rankrun._driver.agent_pool import AgentPool
from rankrun._driver.closing import DISK_TIME, LAST_DISK_TIME
from rankrun._driver.lifecycle import Lifecycle
from rankrun._driver.observing import Runner
from rankrun._driver.spec import JobSpec, Outcome, RankEvent
from rankrun._wire.codec import Message, decode, encode
from rankrun._wire.loop import Callback, Loop
from rankrun._wire.messages import FromRank

_WAKE = 0.5  # a signal that another thread received is handled only when the main one wakes
_KILL_TIME = 5.0


class Job:
    """Stands for one job. Any thread but the driver's may call its methods, and so may a signal handler."""

    def __init__(self, loop: Loop, agents: AgentPool, spec: JobSpec) -> None:
        self._loop, self._options = loop, spec.options
        self._events: SimpleQueue[tuple[FromRank, int, bytes] | None] = SimpleQueue()  # None is the end
        self._ended = threading.Event()
        self._outcome: Outcome | BaseException | None = None
        self._life = Lifecycle(loop, agents, spec, lambda *said: self._events.put(said), self._end)
        self.not_preloaded = self._life.context.not_preloaded

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def begin(self) -> None:
        self.limit(self._options.timeout)
        self._loop.post(self._life.open)

    def next(self) -> RankEvent | None:
        """Waits for what an entry function says next. Gives None once the job has ended.

        An exception that interrupts the wait, such as Ctrl-C's, ends the job before it is passed on.
        """
        try:
            while True:
                had_ended = self.ended
                try:
                    event = self._events.get(timeout=_WAKE)
                except Empty:
                    if had_ended:  # a Ctrl-C came between the taking of the None and its return
                        return None
                    continue
                if event is None:
                    self._events.put(None)  # for the next call
                    return None
                said, attempt, payload = event
                return RankEvent(said.rank, attempt, decode(said.body.encode()), payload)
        except BaseException as error:
            self.unwind(error)
            raise

    def wait(self) -> Outcome:
        """Waits for the end, and drops what the ranks say meanwhile."""
        while self.next():
            pass
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(min(seconds, threading.TIMEOUT_MAX))

    def tell(self, body: Message, payload: bytes = b"") -> None:
        """Sends each rank's entry function a message, declared with `@message(ASIDE)`."""
        self._loop.post(partial(self._life.tell, encode(body).decode(), payload))

    def sync(self) -> None:
        """Returns when all that the ranks have printed so far has been dealt with."""
        self._await(self._life.sync)

    def limit(self, seconds: float | None) -> None:
        """Times the job out so many seconds from now, in place of any earlier limit."""
        self._loop.post(partial(self._life.limit, seconds))

    def signal(self, number: int) -> None:
        """Does what the signal means for a job. It is one that this process has got."""
        self._order(lambda runner: runner.signal(number))
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._hurry(number)

    def interrupt(self, number: int) -> None:
        """Ends the job with this signal, whatever it would otherwise mean."""
        self._order(lambda runner: runner.interrupt(number))
        self._hurry(number)

    def stop(self) -> None:
        """Ends the ranks now, and blames nobody."""
        self._order(lambda runner: runner.interrupt(signal.SIGTERM, self._options.grace_after_failure))

    def kill(self) -> None:
        """Ends the ranks with no grace, as a second Ctrl-C does."""
        self._order(lambda runner: runner.kill())
        self._hurry(signal.SIGINT, LAST_DISK_TIME)

    def freeze(self, frozen: bool) -> None:
        """Suspends the job for Ctrl-Z, or resumes it. Returns when the ranks have been told."""
        self._await(partial(self._life.freeze, frozen))

    def abandon(self, error: BaseException) -> None:
        """Makes `wait` raise the error. The driver's thread calls it, when its loop has ended."""
        self._life.abandon(error)

    def unwind(self, error: BaseException) -> None:
        """Ends the job for a caller that was interrupted. The ranks get their grace, unless that recurs."""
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

    def _order(self, action: Callable[[Runner], object]) -> None:
        self._loop.post(partial(self._life.order, action))

    def _hurry(self, number: int, seconds: float = DISK_TIME) -> None:
        self._loop.post(partial(self._life.closer.hurry, "interrupted", 128 + number, seconds))

    def _await(self, action: Callable[[Callback], object]) -> None:
        done: SimpleQueue[None] = SimpleQueue()
        self._loop.post(partial(action, lambda: done.put(None)))
        while not self.ended:
            try:
                return done.get(timeout=_WAKE)
            except Empty:
                continue

    def _end(self, outcome: Outcome | BaseException) -> None:
        self._outcome = outcome
        self._ended.set()
        self._events.put(None)
