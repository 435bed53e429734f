"""Does a job's file work on a thread, in order, so that a stalled file server delays no heartbeat."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from rankrun._wire.loop import Callback, Loop, raise_here

_K = TypeVar("_K", bound=Hashable)
_Batch = dict[tuple[Callable[[Any, bytes], object], Any], bytearray]
_FULL = 4 << 20  # bytes that may wait for the disk before the ranks must
_LOOK_AGAIN = 0.1


class Disk:
    """Queues file work for its thread. It is used on the driver's thread, where its callbacks run too."""

    def __init__(self, loop: Loop) -> None:
        self.given_up = False
        self._loop = loop
        self._queue: deque[Callback | _Batch] = deque()
        self._changed = threading.Condition()
        self._asked = self._done = 0  # entries of the queue
        self._given = self._written = 0  # bytes
        self._progressed = time.monotonic()
        self._stall_limit = float("inf")
        self._closed = False
        self._for_room: list[Callback] = []
        self._for_turn: deque[tuple[int, Callback]] = deque()
        self._thread = threading.Thread(target=self._run, name="rankrun files", daemon=True)
        self._thread.start()

    def do(self, action: Callback) -> None:
        """Has the thread call the action, after all that was asked for before."""
        with self._changed:
            self._add(action)

    def feed(self, write: Callable[[_K, bytes], object], key: _K, data: bytes) -> None:
        """Calls `write(key, data)`. What gathers for one key while the disk is busy makes one call."""
        with self._changed:
            if not (self._queue and isinstance(batch := self._queue[-1], dict)):
                self._add(batch := {})
            batch.setdefault((write, key), bytearray()).extend(data)
            self._given += len(data)

    def when_room(self, callback: Callback) -> None:
        """Calls back once the disk is close enough behind for more output to be taken."""
        self._for_room.append(callback)
        self._progress()

    def when_done(self, callback: Callback) -> None:
        """Calls back once all that was asked for so far is done, or has been given up."""
        self._for_turn.append((self._asked, callback))
        self._progress()

    def give_up_if_stalled(self, seconds: float) -> None:
        """Gives up, from now on, a disk that does nothing for so long."""
        self._stall_limit = min(self._stall_limit, seconds)
        self._progress()

    def close(self, wait: float = 0.0) -> None:
        """Lets the thread end when it has done what is left, and waits so many seconds for that."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(wait)

    def _add(self, entry: Callback | _Batch) -> None:
        if self._asked == self._done:
            self._progressed = time.monotonic()
        self._queue.append(entry)
        self._asked += 1
        self._changed.notify()

    def _progress(self) -> None:
        if self._stall_limit < float("inf") and self._for_turn and self._for_turn[-1][0] > self._done:
            self.given_up |= time.monotonic() - self._progressed > self._stall_limit
            self._loop.later(_LOOK_AGAIN, self._progress)
        while self._for_room and self._given - self._written <= _FULL:
            self._for_room.pop()()
        while self._for_turn and (self._for_turn[0][0] <= self._done or self.given_up):
            self._for_turn.popleft()[1]()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
                entry = self._queue.popleft()
            try:
                self._carry_out(entry)
            except Exception as error:  # a bug, which must end the job and not just this thread
                self._loop.post(partial(raise_here, error))
            self._done += 1
            self._progressed = time.monotonic()
            self._loop.post(self._progress)

    def _carry_out(self, entry: Callback | _Batch) -> None:
        if not isinstance(entry, dict):
            entry()
            return
        for write, key in list(entry):
            data = bytes(entry.pop((write, key)))
            write(key, data)
            self._written += len(data)
            self._progressed = time.monotonic()
