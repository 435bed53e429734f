"""Connects a rank to its agent, and answers the agent on a thread of its own while the program runs.

The main thread may be stuck in a collective just when the driver needs to know where. The link also holds
the few facts that the parts of a rank share.
"""

import _thread
import os
import signal
import sys
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from rankrun._base import kernel
from rankrun._rank.shims import python_frames, python_start
from rankrun._rank.stack import companions_of, stack_of
from rankrun._shipping import relocation
from rankrun._wire.codec import Message, decode, encode
from rankrun._wire.peer import THREAD_NAME, Peer
from rankrun._wire.rank_messages import Done, Failed, FromRank, GetStack, Release, RunProgram, Stack, ToRank

_SET_THREAD_NAME = 15
SHORT_TIMEOUT = 300.0  # seconds; a longer one only guards against a hang


class AgentLink:
    """A rank's end of the connection. Each observer's rank part gets it, and so does an entry function."""

    current: "AgentLink | None" = None  # this process's, if it is a rank or was forked by one

    def __init__(self, peer: Peer, order: RunProgram, store_fds: list[int]) -> None:
        self.rank = order.rank
        self.program = order.program
        self.variables = order.variables | order.unexported
        # Rank 0 gets the store's port, and a pipe that the agent closes when the store is to end.
        self.port_fd = store_fds[0] if store_fds else None
        self.end_fd = store_fds[1] if store_fds else None
        # Pipes that Python's whole exit has nothing to flush to: those of the output, under any number.
        self.streams = {(status.st_dev, status.st_ino) for status in map(os.fstat, (1, 2))}
        self.dump_fd = 2  # where faulthandler writes
        self.linger = 0.0  # how long to stay, after a good end, while other ranks run
        # Destroyed groups, whose connections a quick exit closes sooner than their destructors would.
        self.unfreed: list[object] = []
        self.all_meet = False  # every rank is known to open the job's store itself, and not in a child
        self.harness_timeouts: set[float] = set()  # those that a test harness has set, and not the program
        # Has the front door remove a FileStore's file afterwards, if it will.
        self.leave_to_caller: Callable[[str], bool] = lambda _: False
        self.leaving = self.done = False  # its exit handlers have begun, and have ended
        self.main_thread = _thread.get_ident()
        self.own_thread = 0  # the answering one
        # What the answering thread does with each type of message, and its payload. None may block. While
        # the job is healthy none may import: the program's own imports, forks and exit can trip over that.
        self.handlers: dict[type, Callable[[Any, bytes], object]] = {
            ToRank: lambda told, payload: self._told.put((told.body, payload)),
            Release: lambda *_: self._released.put(None),
            GetStack: self._send_stack,
        }
        self.before_done: list[Callable[[], object]] = []  # may still send, ahead of Done
        self._repeated: Callable[[], float] | None = None
        self._due = 0.0
        self._peer = peer
        self._relocation = relocation.of_this_rank()
        self._pid = os.getpid()
        self._told: SimpleQueue[tuple[str, bytes]] = SimpleQueue()
        self._released: SimpleQueue[None] = SimpleQueue()
        AgentLink.current = self
        os.register_at_fork(before=python_start.excuse_one_thread, after_in_child=self._close_in_child)

    def start(self) -> None:
        """Starts the answering thread, or raises RuntimeError. threading.enumerate() does not list it."""
        # It inherits blocked signals, so that they always interrupt the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        begun: SimpleQueue[None] = SimpleQueue()
        self.own_thread = _thread.start_new_thread(self._answer, (begun,))
        begun.get()  # Python crashes if a short program ends while a thread is still setting itself up
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def in_rank(self) -> bool:
        """False in a process that the program forked."""
        return os.getpid() == self._pid

    def send(self, message: Message, payload: bytes = b"") -> None:
        """Sends to the agent, from any thread. In a process that the program forked it does nothing."""
        if not self.in_rank:
            return
        if isinstance(message, Done):
            self.done = True
            for last_word in self.before_done:
                last_word()
        self._peer.send(message, payload)

    def repeat(self, action: Callable[[], float], after: float) -> None:
        """Has the answering thread call it, as a handler, and again after the seconds that it returns.

        That ends with the program, or with its first error. There can be only one, set before `start`.
        """
        self._repeated, self._due = action, time.monotonic() + after

    def say(self, body: Message, payload: bytes = b"") -> None:
        """Sends the front door a message of its own, declared with `@message(ASIDE)`."""
        self.send(FromRank(self.rank, self._relocation.back.in_json(encode(body).decode())), payload)

    def hear(self, timeout: float | None = None) -> tuple[Any, bytes]:
        """Waits for what the front door tells all ranks next. Raises queue.Empty after the time-out."""
        body, payload = self._told.get(timeout=timeout)
        # Only now, since the entry's module declares the type.
        return decode(self._relocation.in_json(body).encode()), payload

    def fail(self, failure: Failed, pickled: bytes) -> bool:
        """Reports, then waits with the connections open, so that no peer can fail because of this first.

        Returns False if the report could not be sent.
        """
        if sent := self._peer.send(failure, pickled):
            self.hold(None)
        return sent

    def hold(self, seconds: float | None) -> bool:
        """Waits until the agent releases this rank. Returns False if the time ran out first."""
        try:
            if self.in_rank:
                self._released.put(self._released.get(timeout=seconds))
        except Empty:
            return False
        return True

    def handled_error(self) -> BaseException | None:
        """Returns the exception that the main thread is handling."""
        return python_frames.handled_error(self.main_thread)

    def may_be_caught(self, timeout: float) -> bool:
        """Whether a time-out is so short that the program may mean to meet it, and to go on."""
        return timeout <= SHORT_TIMEOUT and timeout not in self.harness_timeouts

    def drop_handlers(self) -> None:
        """Forgets the handlers, before Python's exit.

        They may lead to the program's objects, and Python never frees what a thread can reach.
        """
        self.handlers = {GetStack: self._send_stack}
        self._repeated = None

    def _close_in_child(self) -> None:
        """Closes a forked child's copies. It may outlive the job, and would keep the next from its port."""
        self._peer.close()
        if self.port_fd is not None:
            os.close(self.port_fd)
            self.port_fd = None

    def _answer(self, begun: SimpleQueue[None]) -> None:
        if kernel.LINUX:
            kernel.libc.prctl(_SET_THREAD_NAME, THREAD_NAME)
        begun.put(None)
        while received := self._peer.receive(self._repeat_if_due):
            try:  # noqa: SIM105
                self.handlers[type(received[0])](*received)
            except Exception:
                pass  # the program may have broken anything, even imports, and must still be released
            del received  # or a large payload would stay in memory until the next message
        self._released.put(None)  # the agent is gone

    def _repeat_if_due(self) -> float | None:
        action = self._repeated
        if not action or self.leaving:
            return None
        if (left := self._due - time.monotonic()) <= 0:
            try:
                left = action()
            except Exception:
                self._repeated = None
            self._due = time.monotonic() + left
        return max(left, 0)

    def _send_stack(self, message: Message, payload: bytes) -> None:
        error = self.handled_error()
        frames = sys._current_frames()
        del frames[_thread.get_ident()]  # or it would be in a cycle, with all that the other frames hold
        main = frames.pop(self.main_thread, None)
        seen = Stack(self.rank, "answered", stack_of(main), companions=companions_of(main, frames))
        # Describing an exception runs the program's own code, which a healthy rank is spared.
        if error is not None and message == GetStack(force=True):
            from rankrun._rank import failure

            seen = seen._replace(handling=failure.describe(self.rank, error))
        self.send(seen)
