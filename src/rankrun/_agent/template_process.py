"""One template as its agent sees it. It answers one request at a time."""

import os
import signal
import socket
from collections.abc import Callable
from functools import partial

from rankrun._agent import tree
from rankrun._agent.children import Children
from rankrun._agent.runtime import NodeRuntime
from rankrun._agent.streams import OutputPipe
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Message, Prepare
from rankrun._wire.peer import send_descriptors
from rankrun._wire.rank_messages import Streams
from rankrun._wire.template_messages import Fork, Forked

_MOST_OUTPUT = 64 << 10

# Takes the answer to a request or, if the template ended without one, its exit status.
OnAnswer = Callable[[Message | int], object]


class Template:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        prepare: Prepare,
        runtime: NodeRuntime,
        parent: "Template | None",
    ) -> None:
        """Starts a branch of the parent, or else a new interpreter. Raises OSError."""
        self.pid = 0
        self.alive = True
        self.steps: list[str] = list(parent.steps) if parent else []
        # What the imports printed.
        self.output: dict[int, bytearray] = {
            n: bytearray(parent.output[n] if parent else b"") for n in (1, 2)
        }
        self._children = children
        self._on_answer: OnAnswer | None = None
        self._held: list[Message | int] = []
        self._socket, theirs = socket.socketpair()
        self._channel = Channel(loop, os.dup(self._socket.fileno()))
        self._channel.listen(lambda answer, _: self._answered(answer), lambda _: None)
        self._pipes = [
            OutputPipe(loop, prepare.terminals[n - 1], partial(self._keep, n)) for n in self.output
        ]
        stdio = [os.open(os.devnull, os.O_RDONLY), *(pipe.child_end for pipe in self._pipes)]
        try:
            if parent:
                send_descriptors(self._socket, Streams(), stdio)
                parent.fork([theirs.fileno()], Fork(last=False, branch=True), self._branched)
            else:
                title = runtime.program.command_line(runtime.python)
                spawn = children.spawn_helper
                self._born(
                    spawn(
                        runtime.python, "template", runtime.env, runtime.folder, stdio, theirs.fileno(), title
                    )
                )
        except OSError:
            self._close()
            raise
        finally:
            theirs.close()
            for fd in stdio:
                os.close(fd)

    @property
    def busy(self) -> bool:
        return self._on_answer is not None

    def ask(self, request: Message, on_answer: OnAnswer) -> None:
        self._on_answer = on_answer
        self._channel.send(request)

    def fork(self, controls: list[int], request: Fork, on_answer: OnAnswer) -> None:
        def answered(answer: Message | int) -> None:
            on_answer(answer)
            if not self.busy:
                self._children.expect_adoptions(False)

        self._children.expect_adoptions(True)
        self._on_answer = answered
        try:
            send_descriptors(self._socket, request, controls)
        except OSError:
            tree.send(self.pid, signal.SIGKILL)  # its exit is then the answer

    def kill(self) -> None:
        self._on_answer = None
        if self.alive and self.pid:
            tree.send(self.pid, signal.SIGKILL)
        self._close()

    def _branched(self, answer: Message | int) -> None:
        if isinstance(answer, Forked) and answer.pids:
            self._born(answer.pids[0])
        else:
            self._exited(-signal.SIGKILL)

    def _born(self, pid: int) -> None:
        self.pid = pid
        self._children.watch(pid, self._exited)
        if self._held:
            self._answered(self._held.pop())

    def _keep(self, stream: int, data: bytes) -> None:
        self.output[stream] += data[: _MOST_OUTPUT - len(self.output[stream])]

    def _answered(self, answer: Message | int) -> None:
        if not self.pid and self.alive:
            self._held.append(answer)  # a branch can be quicker than its parent's news of it
            return
        for pipe in self._pipes:
            pipe.drain()
        on_answer, self._on_answer = self._on_answer, None
        if on_answer:
            on_answer(answer)

    def _exited(self, code: int) -> None:
        self.alive = False
        self._channel.drain()
        self._answered(code)
        self._close()

    def _close(self) -> None:
        self.alive = False
        self._channel.close()
        self._socket.close()
        for pipe in self._pipes:
            pipe.close()
