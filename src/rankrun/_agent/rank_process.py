"""One rank as its agent sees it: its streams, its control socket and its end."""

import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from rankrun._agent import tree
from rankrun._agent.streams import OutputPipe
from rankrun._base import kernel
from rankrun._observers.diagnosis.messages import LookNative, Probed, Pulse, Usage, Watch
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import (
    AskUnwinding,
    Done,
    Exited,
    Failed,
    Frame,
    GetStack,
    Message,
    Release,
    Stack,
    Streams,
    Unwinding,
)
from rankrun._wire.peer import send_descriptors

if TYPE_CHECKING:
    from rankrun._agent.stack_sampler import StackSampler
    from rankrun._observers.diagnosis.agent import ProgressMonitor

_TAIL = 64 << 10
_LAST_WORDS = 4 << 10


class RankProcess:
    def __init__(
        self,
        rank: int,
        loop: Loop,
        terminals: list[int],
        report: Callable[[Message, bytes], object],
        output: Callable[[int, int, bytes], object],
    ) -> None:
        self.rank = rank
        self.pid = 0
        self.alive = False
        self.signalled_group = False
        self.printed = 0  # bytes
        self.pipes = [
            OutputPipe(loop, terminals[stream - 1], partial(self.wrote, stream)) for stream in (1, 2)
        ]
        self._loop, self._report, self._output = loop, report, output
        self._control: Channel | None = None
        self._stderr = bytearray()
        self._dump: bytearray | None = None  # standard error, held back while a dump is in it
        self.ending = False  # it has failed or finished, and is on its way out
        self._handles = self._terminated = False
        self._store_fd: int | None = None
        self._sampler: StackSampler | None = None
        self._sentry: ProgressMonitor | None = None
        self._farewell: Probed | None = None  # its last word, kept until the driver watches

    def connect(self, fds: list[int], port: int | None) -> socket.socket:
        """For a Python rank: the other end of a control socket on which these descriptors wait.

        With the store's port comes a pipe, whose closing ends the process that serves the store.
        """
        ours, theirs = socket.socketpair()
        if port is None:
            send_descriptors(ours, Streams(), fds)
        else:
            pipe, self._store_fd = os.pipe()
            send_descriptors(ours, Streams(), [*fds, port, pipe])
            os.close(pipe)
        self._control = Channel(self._loop, ours.detach())
        self._control.listen(self._heard, lambda _: None)
        return theirs

    def wrote(self, stream: int, data: bytes) -> None:
        if stream == 2 and self._dump is not None:
            self._dump += data
            return
        self.printed += len(data)
        if stream == 2:
            self._stderr += data
            del self._stderr[:-_TAIL]
        self._output(self.rank, stream, data)

    def tell(self, message: Message, payload: bytes = b"") -> None:
        if self._control:
            self._control.send(message, payload, bulk=bool(payload))

    def signal(self, number: int) -> None:
        if self.alive:
            tree.send(-self.pid if number in (signal.SIGSTOP, signal.SIGCONT) else self.pid, number)

    def stop(self, number: int) -> None:
        """A Python rank is signalled alone, since its handler may need its workers to save.

        Any other may be a shell, which would not pass the signal on, so its whole group gets it.
        """
        if not self.alive:
            return
        if number == signal.SIGKILL or not self.is_python:
            tree.send(-self.pid, number)
            self.signalled_group = True
        elif not (self.ending or self._terminated):
            self.signal(number)
        self.signal(signal.SIGCONT)

    def release(self) -> None:
        self.tell(Release(self.rank))

    def end_store(self) -> None:
        if self._store_fd is not None:
            os.close(self._store_fd)
            self._store_fd = None

    def handle(self, message: Message, payload: bytes) -> None:
        """A message from the driver for this rank, or for every rank."""
        if isinstance(message, GetStack | LookNative):
            from rankrun._agent.stack_sampler import StackSampler

            self._sampler = self._sampler or StackSampler(self, self._loop, self._report)
            self._sampler.look(
                force=isinstance(message, GetStack) and message.force, native=isinstance(message, LookNative)
            )
        elif isinstance(message, Watch):
            from rankrun._observers.diagnosis.agent import ProgressMonitor

            self._sentry = self._sentry or ProgressMonitor(self, self._loop, self._report, message)
            if self._farewell:
                self._sentry.hear(self._farewell)
        elif isinstance(message, Usage):
            from rankrun._observers.diagnosis.activity import usage

            self._report(usage(self.rank, self.pid if self.alive else 0), b"")
        elif isinstance(message, AskUnwinding) and (not self.is_python or tree.is_stopped(self.pid)):
            self._report(Unwinding(self.rank), b"")
        else:
            self.tell(message, payload)

    @property
    def has_writers(self) -> bool:
        """Whether any process still has the rank's standard output or error."""
        return any(pipe.is_open for pipe in self.pipes)

    def divert(self, keep: Callable[[bytes], object]) -> None:
        """What the rank's descendants print from now on goes there, and waits for no credit."""
        self._output = lambda rank, stream, data: keep(data)
        for part in (self._sampler, self._sentry):
            if part:
                part.close()
        for pipe in self.pipes:
            pipe.flow(True)

    def begin_dump(self) -> None:
        """The rank prints its threads without needing the GIL, which can crash a busy process."""
        self.pipes[1].drain()
        self._dump = bytearray()
        self.signal(kernel.DUMP_SIGNAL)
        self.signal(signal.SIGCONT)

    def end_dump(self) -> list[Frame]:
        """The main thread's stack. All else that the rank printed meanwhile is passed on."""
        if self._dump is None:
            return []
        from rankrun._model import stacks

        self.pipes[1].drain()
        text, self._dump = bytes(self._dump), None
        if rest := stacks.without_dumps(text):
            self.wrote(2, rest)
        return stacks.main_thread(text.decode(errors="replace"))

    def ended(self, status: int, out_of_memory: Callable[[], bool]) -> Exited:
        """Passes on all that the rank said and printed, so that none of it follows the news of its end."""
        self.alive = False
        if self._sampler:
            self._sampler.hurry()
        if self._control:
            self._control.drain()
            self._control.close()
        for pipe in self.pipes:
            pipe.drain()
        if not kernel.LINUX:
            tree.send(-self.pid, signal.SIGTERM)  # the only way to its descendants there
        if status == 0:
            return Exited(self.rank, 0, None)
        from rankrun._model import stacks

        text = self._stderr.decode(errors="replace")
        words = stacks.before_crash(text)[-_LAST_WORDS:]
        if status > 0:
            return Exited(self.rank, status, None, words)
        starved = status == -signal.SIGKILL and out_of_memory()
        return Exited(self.rank, None, -status, words, stacks.crashed_thread(text), starved)

    def close(self) -> None:
        self.end_store()
        self.end_dump()
        for part in (self._sampler, self._sentry, self._control):
            if part:
                part.close()
        for pipe in self.pipes:
            pipe.drain()
            pipe.close()

    @property
    def is_python(self) -> bool:
        """No longer true of a rank that has replaced itself with another program."""
        return self._control is not None and not self._control.closed

    def _serve_handler(self, answer: Unwinding) -> Unwinding:
        """A rank that saves on SIGTERM gets it ahead of the rest, before its next collective can end it.

        Only a second answer shows that no error was on its way to the rank already.
        """
        again, self._handles = self._handles, answer.state == "handles"
        if not self._handles:
            return answer
        if again:
            self.stop(signal.SIGTERM)
            self._terminated = True
        return answer._replace(state="" if self._terminated else "guarded")

    def _heard(self, message: Message, payload: bytes) -> None:
        self.ending |= isinstance(message, Failed | Done)
        if isinstance(message, Stack):
            if self._sampler:
                self._sampler.answered(message)
        elif isinstance(message, Unwinding):
            self._report(self._serve_handler(message), b"")
        elif not isinstance(message, Probed | Pulse):
            self._report(message, payload)
        elif self._sentry:
            self._sentry.hear(message)
        elif isinstance(message, Probed):
            self._farewell = message
