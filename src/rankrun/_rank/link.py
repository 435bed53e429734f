"""A rank's connection to its agent, and the thread that answers on it while the program runs."""

import _thread
import os
import signal
import sys
from queue import Empty, SimpleQueue
from typing import Any

from rankrun._wire.messages import Become, Failed, Look, Message, Release, Said, Seen, Tell
from rankrun._wire.peer import Peer


class Link:
    """An entry function gets one, to talk with the front door that started it."""

    def __init__(self, peer: Peer, become: Become, port_fd: int | None) -> None:
        self.rank = become.rank
        self.program = become.program
        self.variables = become.variables
        self.port_fd = port_fd
        self.linger = 0.0  # how long to stay, after a good end, while other ranks run
        self._peer = peer
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._told: SimpleQueue[tuple[Any, bytes]] = SimpleQueue()
        self._released: SimpleQueue[None] = SimpleQueue()
        os.register_at_fork(after_in_child=peer.close)
        # A bare thread, which the program's threading.enumerate() does not list. It starts with
        # signals blocked, so that they always interrupt the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._answer, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def in_rank(self) -> bool:
        """False in a process that the program forked."""
        return os.getpid() == self._pid

    def send(self, message: Message, payload: bytes = b"") -> None:
        if self.in_rank:
            self._peer.send(message, payload)

    def say(self, data: Any, payload: bytes = b"") -> None:
        self.send(Said(self.rank, data), payload)

    def hear(self) -> tuple[Any, bytes]:
        """Wait for what the front door tells all ranks next."""
        return self._told.get()

    def fail(self, failure: Failed, pickled: bytes = b"") -> None:
        """Report, then keep the connections open, so that no peer can fail because of this first."""
        self.send(failure, pickled)
        self.hold(None)

    def hold(self, seconds: float | None) -> None:
        if self.in_rank:
            try:  # noqa: SIM105
                self._released.put(self._released.get(timeout=seconds))
            except Empty:
                pass

    def _answer(self) -> None:
        while received := self._peer.receive():
            message, payload = received
            if isinstance(message, Tell):
                self._told.put((message.data, payload))
            elif isinstance(message, Release):
                self._released.put(None)
            elif isinstance(message, Look):
                self.send(self._seen())
            del received, payload
        self._released.put(None)

    def _seen(self) -> Seen:
        from rankrun._rank import failure

        handled: Any = sys._current_exceptions().get(self._main_thread)
        error = handled[1] if isinstance(handled, tuple) else handled
        frames = failure.stack_of(sys._current_frames().get(self._main_thread))
        return Seen(self.rank, "answered", frames, error and failure.describe(self.rank, error))
