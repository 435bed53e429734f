"""One rank as its agent sees it: its streams, its control socket and its end."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from rankrun._agent import tree
from rankrun._agent.streams import OutputPipe
from rankrun._base import kernel
from rankrun._model.frame import Frame
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import AskUnwinding, Done, Exited, Failed, Message, Release, Unwinding
from rankrun._wire.peer import send_descriptors
from rankrun._wire.rank_messages import Streams

_TAIL = 64 << 10
_TORCHS_TRACEBACK = b"]: Traceback (most recent call last):"  # after "[rank0", once a group has started


class Follower(Protocol):
    """Follows the Pythons that a rank's command runs. See wrapper.py."""

    def receive(self, fd: int, line: list[int]) -> None: ...
    def explain(self, status: int, stderr: bytes, end: Callable[[int], Exited]) -> Exited: ...


class RankProcess:
    def __init__(
        self,
        rank: int,
        loop: Loop,
        terminals: list[int],
        report: Callable[[Message, bytes], object],
        output: Callable[[int, int, bytes], object],
    ) -> None:
        if quoted := sys.modules.get("linecache"):
            quoted.checkcache()  # a kept agent has read these files before the program was edited
        self.rank = rank
        self.pid = 0
        self.alive = False
        self.signalled_group = False
        self.printed = 0  # bytes
        self.pipes = [
            OutputPipe(loop, terminals[stream - 1], partial(self.wrote, stream)) for stream in (1, 2)
        ]
        self.loop, self._report, self._output = loop, report, output
        self._control: Channel | None = None
        self.is_command = True  # it was not started as a Python rank, though a Python in it may answer
        self.wrapper: Follower | None = None
        self._inner_pid = 0
        self._stderr = bytearray()
        self._dump: bytearray | None = None  # standard error, held back while a dump is in it
        self.ending = False  # it has failed or finished, and is on its way out
        self._handles = self._terminated = False
        self._store_fd: int | None = None
        # Where observers hook in. A message without a handler is passed on, to the rank or to the driver.
        self.from_driver: dict[type, Callable[[Any], object]] = {AskUnwinding: self._ask_unwinding}
        self.from_rank: dict[type, Callable[[Any], object]] = {Unwinding: self._serve_handler}
        self.on_exit: list[Callable[[], object]] = []  # before its last words are read
        self.on_close: list[Callable[[], object]] = []  # nothing may be reported after these

    def connect(self, fds: list[int], port: int | None) -> socket.socket:
        """Makes a Python rank's control socket, and returns the rank's end, at which these descriptors wait.

        With the store's port comes a pipe, whose closing ends the process that serves the store.
        """
        ours, theirs = socket.socketpair()
        if port is None:
            send_descriptors(ours, Streams(), fds)
        else:
            pipe, self._store_fd = os.pipe()
            send_descriptors(ours, Streams(), [*fds, port, pipe])
            os.close(pipe)
        self._control = Channel(self.loop, ours.detach())
        self._control.listen(self.hear, lambda _: None)
        self.is_command = False
        return theirs

    def link(self, control: Channel | None, pid: int) -> None:
        """Has this Python answer for a command from now on, or none."""
        self._control, self._inner_pid = control, pid

    def wrote(self, stream: int, data: bytes) -> None:
        if stream == 2 and self._dump is not None:
            self._dump += data
            return
        self.printed += len(data)
        if stream == 2:
            self._stderr += data
            del self._stderr[:-_TAIL]
        self._output(self.rank, stream, data)

    def report(self, message: Message, payload: bytes = b"") -> None:
        """Sends it to the driver."""
        self._report(message, payload)

    def tell(self, message: Message, payload: bytes = b"") -> None:
        if self._control:
            self._control.send(message, payload)

    def signal(self, number: int) -> None:
        if self.alive:
            tree.send(-self.pid if number in (signal.SIGSTOP, signal.SIGCONT) else self.pid, number)

    def stop(self, number: int) -> None:
        """Signals a Python rank alone, since its handler may need its workers to save.

        Any other may be a shell, which would not pass the signal on, so its whole group gets it.
        """
        if not self.alive:
            return
        if number == signal.SIGKILL or self.is_command or not self.is_python:
            if number == signal.SIGKILL or not self._terminated:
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
        """Deals with a message from the driver for this rank, or for every rank."""
        if handler := self.from_driver.get(type(message)):
            handler(message)
        else:
            self.tell(message, payload)

    @property
    def has_writers(self) -> bool:
        """Whether any process still has the rank's standard output or error."""
        return any(pipe.is_open for pipe in self.pipes)

    def divert(self, keep: Callable[[bytes], object]) -> None:
        """Sends what the rank's descendants print to `keep` from now on, without waiting for credit."""
        self._output = lambda rank, stream, data: keep(data)
        while self.on_close:
            self.on_close.pop()()
        for pipe in self.pipes:
            pipe.flow(True)

    def begin_dump(self) -> None:
        """Has the rank print its threads. That needs no GIL, and so can crash a busy process."""
        self.pipes[1].drain()
        self._dump = bytearray()
        self.signal(kernel.DUMP_SIGNAL)
        self.signal(signal.SIGCONT)

    def end_dump(self) -> list[Frame]:
        """Returns the main thread's stack, and passes on all else that the rank printed meanwhile."""
        if self._dump is None:
            return []
        from rankrun._model import stacks

        self.pipes[1].drain()
        text, self._dump = bytes(self._dump), None
        if rest := stacks.without_dumps(text):
            self.wrote(2, rest)
        return stacks.main_thread(text.decode(errors="replace"))

    def ended(self, status: int, out_of_memory: Callable[[], bool], memory: int) -> Exited:
        """Passes on all that the rank said and printed, so that none of it follows the news of its end."""
        self.alive = False
        for callback in self.on_exit:
            callback()
        if self._control:
            self._control.drain()
            self._control.close()
        for pipe in self.pipes:
            pipe.drain()
        if not kernel.LINUX:
            tree.send(-self.pid, signal.SIGTERM)  # the only way to its descendants there
        if status == 0:
            return Exited(self.rank, 0, None)
        from rankrun._agent.last_words import bad_end

        def end(code: int) -> Exited:
            return bad_end(self.rank, code, self._stderr.decode(errors="replace"), out_of_memory, memory)

        if self.wrapper:
            return self.wrapper.explain(status, bytes(self._stderr), end)
        exited = end(status)
        if self.is_command and status > 0 and _TORCHS_TRACEBACK in self._stderr:
            from rankrun._model.stack_groups import HOW_TO_GET_INSIDE

            return exited._replace(stderr=f"{exited.stderr.rstrip()}\n{HOW_TO_GET_INSIDE}\n")
        return exited

    def close(self) -> None:
        self.end_store()
        self.end_dump()
        while self.on_close:
            self.on_close.pop()()
        if self._control:
            self._control.close()
        for pipe in self.pipes:
            pipe.drain()
            pipe.close()

    @property
    def program_pid(self) -> int:
        """The process that runs the program, and answers on the control socket."""
        return self._inner_pid or self.pid

    @property
    def is_python(self) -> bool:
        """Whether anybody answers for it: not after an exec, nor between a command's Pythons."""
        return self._control is not None and not self._control.closed

    def _ask_unwinding(self, question: AskUnwinding) -> None:
        if self.is_python and not tree.is_stopped(self.program_pid):
            self.tell(question)
        else:
            self.report(Unwinding(self.rank))

    def _serve_handler(self, answer: Unwinding) -> None:
        """Sends SIGTERM early to a rank that saves on it, before its next collective can end it.

        Only a second answer shows that no error was on its way to the rank already.
        """
        again, self._handles = self._handles, answer.state == "handles"
        if not self._handles:
            return self.report(answer)
        if again:
            self.stop(signal.SIGTERM)
            self._terminated = True
        self.report(answer._replace(state="" if self._terminated else "guarded"))

    def hear(self, message: Message, payload: bytes) -> None:
        """Deals with a message from the rank."""
        self.ending |= isinstance(message, Failed | Done)
        if handler := self.from_rank.get(type(message)):
            handler(message)
        else:
            self.report(message, payload)
