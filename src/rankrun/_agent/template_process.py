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
from rankrun._wire.messages import Message
from rankrun._wire.peer import send_descriptors
from rankrun._wire.rank_messages import Streams
from rankrun._wire.template_messages import Fork, Forked, Preloaded, RankStart

_MOST_OUTPUT = 64 << 10
_MOST_AT_ONCE = 32  # descriptors in one message, within any usual limit

# Takes the answer to a request or, if the template ended without one, its exit status.
OnAnswer = Callable[[Message | int], object]


class Template:
    def __init__(self, loop: Loop, children: Children, terminals: list[int]) -> None:
        """Makes its socket and streams. The process comes from `spawn`, or from another's `branch`."""
        self.pid = 0
        self.alive = True
        self.output = {1: bytearray(), 2: bytearray()}  # what native code and --preload's modules printed
        self.depends: dict[str, str | None] | None = None  # of a branch that has answered
        self.has_collected = False
        self.holds: list[str] = []  # its largest packages
        self._children = children
        self._on_answer: OnAnswer | None = None
        self._held: list[Message | int] = []
        self._socket, self._theirs = socket.socketpair()
        self._channel = Channel(loop, os.dup(self._socket.fileno()))
        self._channel.listen(lambda answer, _: self._answered(answer), lambda _: None)
        self._pipes = [OutputPipe(loop, terminals[n - 1], partial(self._keep, n)) for n in self.output]
        self._stdio = [os.open(os.devnull, os.O_RDONLY), *(pipe.child_end for pipe in self._pipes)]

    def spawn(self, runtime: NodeRuntime) -> bool:
        """Starts a new interpreter as this template. Returns whether it could."""
        python, title = runtime.python, runtime.program.command_line(runtime.python)
        control, spawn = self._theirs.fileno(), self._children.spawn_helper
        try:
            self._born(spawn(python, "template", runtime.env, runtime.folder, self._stdio, control, title))
        except OSError:
            self._close()
        self._hand_over()
        return self.alive

    def branch(self, branches: list["Template"]) -> None:
        """Forks this template into each of those."""
        batch, rest = branches[:_MOST_AT_ONCE], branches[_MOST_AT_ONCE:]

        def forked(answer: Message | int) -> None:
            pids = answer.pids if isinstance(answer, Forked) else []
            for index, branch in enumerate(batch):
                branch._hand_over()
                if index < len(pids):
                    branch._born(pids[index])
                else:
                    branch._exited(-signal.SIGKILL)
            self.branch(rest)

        for branch in branches:
            if branch._stdio:
                branch.output = {stream: bytearray(data) for stream, data in self.output.items()}
                send_descriptors(branch._socket, Streams(), branch._stdio)
                branch._close_stdio()
        if batch and self.alive:
            self.fork([branch._theirs.fileno() for branch in batch], Fork(last=False, branch=True), forked)
        elif batch:
            forked(0)

    def serves(self, rank: RankStart) -> bool:
        """Whether this is a branch that has read no variable which the rank has otherwise."""
        known = self.depends
        return known is not None and all(rank.variables.get(name) == value for name, value in known.items())

    @property
    def busy(self) -> bool:
        return self._on_answer is not None

    def ask(self, request: Message, on_answer: OnAnswer) -> None:
        self._on_answer = on_answer
        if self.alive:
            self._channel.send(request)
        else:
            self._answered(-signal.SIGKILL)

    def fork(self, controls: list[int], request: Fork, on_answer: OnAnswer) -> None:
        def answered(answer: Message | int) -> None:
            on_answer(answer)
            if not self.busy:
                self._children.expect_adoptions(self, False)

        self._children.expect_adoptions(self, True)
        self._on_answer = answered
        try:
            send_descriptors(self._socket, request, controls)
        except OSError:
            tree.send(self.pid, signal.SIGKILL)  # its exit is then the answer

    def kill(self) -> None:
        self._on_answer = None
        if self.alive and self.pid:
            tree.send(-self.pid, signal.SIGKILL)
        self._close()

    def _hand_over(self) -> None:
        self._theirs.close()
        self._close_stdio()

    def _close_stdio(self) -> None:
        while self._stdio:
            os.close(self._stdio.pop())

    def _born(self, pid: int) -> None:
        self.pid = pid
        if not self.alive:
            tree.send(pid, signal.SIGKILL)  # it was given up while it was being forked
        if self._held:
            self._answered(self._held.pop())
        self._children.watch(pid, self._exited)

    def _keep(self, stream: int, data: bytes) -> None:
        self.output[stream] += data[: _MOST_OUTPUT - len(self.output[stream])]

    def _answered(self, answer: Message | int) -> None:
        if not self.pid and self.alive:
            self._held.append(answer)  # a branch can be quicker than its parent's news of it
            return
        for pipe in self._pipes:
            pipe.drain()
        if isinstance(answer, Preloaded):
            self.holds, self.depends = answer.holds, answer.depends
        on_answer, self._on_answer = self._on_answer, None
        if on_answer:
            on_answer(answer)

    def _exited(self, code: int) -> None:
        self.alive = False
        if code and self.pid:
            tree.send(-self.pid, signal.SIGKILL)  # what its imports have started
        self._channel.drain()
        self._answered(code)
        self._close()

    def _close(self) -> None:
        self.alive = False
        self._children.expect_adoptions(self, False)
        self._hand_over()
        self._channel.close()
        self._socket.close()
        for pipe in self._pipes:
            pipe.close()
