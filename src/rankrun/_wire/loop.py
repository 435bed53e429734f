"""A small event loop over selectors: asyncio costs more to import than a whole job may take."""

import heapq
import os
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable

Callback = Callable[[], object]

_IDLE_WAIT = 3600.0  # the system call overflows at about 24 days
_TIMED_WAIT = 0.25  # while a timer is set, since a stop shows only as a wait that took too long
_LEEWAY = 0.5  # what a callback, or a late waking, may add to the clock


class Timer:
    def __init__(self, when: float, callback: Callback) -> None:
        self.when = when
        self.callback: Callback | None = callback

    def __lt__(self, other: "Timer") -> bool:
        return self.when < other.when

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Only post and now may be called from another thread."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watches: dict[int, dict[int, Callback]] = {}
        self._timers: list[Timer] = []
        self._tidy_at = 64
        self._posted: deque[Callback] = deque()
        self._running = True
        # The system's time and the loop's at the start of the current step, and the most that it counts.
        self._step = time.monotonic(), 0.0, float("inf")
        self._wake_read, wake_write = os.pipe()
        os.set_blocking(wake_write, False)
        # A file object, so that a late post meets a closed file and never a reused descriptor.
        self._wake = open(wake_write, "wb", buffering=0)  # noqa: SIM115
        self.on_readable(self._wake_read, self._run_posted)

    def now(self) -> float:
        """The seconds for which this loop has run, by which its timers go.

        Time in which the process was stopped, frozen or held up counts as less than a second, so that
        nobody is taken for silent or slow while it could not have been heard.
        """
        began, before, most = self._step
        return before + min(time.monotonic() - began, most)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(fd, selectors.EVENT_READ, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(fd, selectors.EVENT_WRITE, callback)

    def close_fd(self, fd: int) -> None:
        if self._watches.pop(fd, None):
            self._selector.unregister(fd)
        os.close(fd)

    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], object]) -> None:
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda number, _: self.post(lambda: callback(number)))

    def later(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) > self._tidy_at:
            self._timers = sorted(timer for timer in self._timers if timer.callback)
            self._tidy_at = 64 + 2 * len(self._timers)
        timer = Timer(self.now() + seconds, callback)
        heapq.heappush(self._timers, timer)
        return timer

    def after_reading(self, callback: Callback) -> None:
        """Calls back when each descriptor that is readable by now has had its turn."""
        # A timer may ring in this pass, but not one that a timer has set.
        self.later(0, lambda: self.later(1e-6, callback))

    def post(self, callback: Callback) -> None:
        self._posted.append(callback)
        try:  # noqa: SIM105
            self._wake.write(b"\0")
        except (ValueError, OSError):
            pass  # the loop has ended

    def run(self) -> None:
        """Runs until `stop`. It may then be run again, with the watches and timers that are left."""
        while self._running:
            wait = min(max(self._timers[0].when - self.now(), 0), _TIMED_WAIT) if self._timers else _IDLE_WAIT
            self._begin_step(wait)
            for key, events in self._selector.select(wait):
                # An earlier callback may have closed this descriptor, and its number be in use again.
                callbacks: dict[int, Callback] = key.data
                for event in (selectors.EVENT_READ, selectors.EVENT_WRITE):
                    if events & event and event in callbacks and self._watches.get(key.fd) is callbacks:
                        self._begin_step()
                        callbacks[event]()
            now = self.now()
            while self._timers and self._timers[0].when <= now:
                if callback := heapq.heappop(self._timers).callback:
                    self._begin_step()
                    callback()
        self._running = True

    def stop(self) -> None:
        self._running = False

    def close(self) -> None:
        self._selector.close()
        self._wake.close()
        os.close(self._wake_read)

    def _begin_step(self, wait: float = 0.0) -> None:
        (began, before, most), now = self._step, time.monotonic()
        self._step = now, before + min(now - began, most), wait + _LEEWAY

    def _run_posted(self) -> None:
        os.read(self._wake_read, 4096)
        while self._posted:
            self._posted.popleft()()

    def _watch(self, fd: int, event: int, callback: Callback | None) -> None:
        callbacks = self._watches.get(fd, {})
        before = sum(callbacks)
        after = before | event if callback else before & ~event
        if before and not after:
            self._selector.unregister(fd)
            del self._watches[fd]
        elif after != before:
            (self._selector.modify if before else self._selector.register)(fd, after, callbacks)
            self._watches[fd] = callbacks
        if callback:
            callbacks[event] = callback
        else:
            callbacks.pop(event, None)


def raise_here(error: BaseException) -> None:
    """Is for a thread to post, so that its bug ends the loop and not just the thread."""
    raise error
