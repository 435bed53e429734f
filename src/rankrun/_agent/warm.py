"""The agent's side of a template: starts it, keeps it while it fits, and preloads less when it must."""

import os
import signal
import socket
from collections.abc import Callable
from functools import partial

from rankrun._agent import tree
from rankrun._agent.children import Children
from rankrun._agent.streams import Outlet
from rankrun._errors import too_many_processes
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Fork, Forked, Message, Preload, Preloaded, Prepare
from rankrun._wire.peer import MAX_DESCRIPTORS, send_descriptors

_MOST_OUTPUT = 64 << 10
_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

# Takes the answer to a request or, if the template ended without one, its exit status.
_OnAnswer = Callable[[Message | int], object]


class Template:
    """One template process, which answers one request at a time."""

    def __init__(self, loop: Loop, children: Children, prepare: Prepare, env: dict[str, str]) -> None:
        self.steps: list[str] = []
        self.alive = True
        self.output = {1: bytearray(), 2: bytearray()}  # what the imports printed
        self._on_answer: _OnAnswer | None = None
        self._socket, theirs = socket.socketpair()
        self._channel = Channel(loop, os.dup(self._socket.fileno()))
        self._channel.listen(lambda answer, _: self._answered(answer), lambda _: None)
        self._outlets = [Outlet(loop, prepare.terminals[n - 1], partial(self._keep, n)) for n in self.output]
        stdio = [os.open(os.devnull, os.O_RDONLY), *(outlet.child_end for outlet in self._outlets)]
        title = prepare.program.command_line(prepare.python)
        try:
            self.pid = children.spawn_helper(
                prepare.python, "template", env, prepare.cwd, stdio, theirs.fileno(), title
            )
        except OSError:
            self._close()
            raise
        finally:
            theirs.close()
            for fd in stdio:
                os.close(fd)
        children.watch(self.pid, self._exited)

    @property
    def busy(self) -> bool:
        return self._on_answer is not None

    def preload(self, request: Preload, on_answer: _OnAnswer) -> None:
        self._on_answer = on_answer
        self._channel.send(request)

    def fork(self, controls: list[int], last: bool, on_answer: _OnAnswer) -> None:
        self._on_answer = on_answer
        try:
            send_descriptors(self._socket, Fork(last), controls)
        except OSError:
            tree.send(self.pid, signal.SIGKILL)  # its exit is then the answer

    def kill(self) -> None:
        self._on_answer = None
        if self.alive:
            tree.send(self.pid, signal.SIGKILL)
            self._close()

    def _keep(self, stream: int, data: bytes) -> None:
        self.output[stream] += data[: _MOST_OUTPUT - len(self.output[stream])]

    def _answered(self, answer: Message | int) -> None:
        for outlet in self._outlets:
            outlet.drain()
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
        for outlet in self._outlets:
            outlet.close()


class Keeper:
    """Holds at most one template, from one attempt to the next."""

    def __init__(self, loop: Loop, children: Children) -> None:
        self._loop, self._children = loop, children
        self._template: Template | None = None
        self._made_for: object = None
        self._unfit: set[str] = set()

    @property
    def template(self) -> Template | None:
        return self._template if self._template and self._template.alive else None

    def warm_up(
        self,
        prepare: Prepare,
        env: dict[str, str],
        ready: Callable[[Template | None, str], object],
        failed: Callable[[str], object],
        note: str = "",
    ) -> None:
        """Calls `ready` with the template, or None for a cold start, and why less was preloaded."""
        warmth = prepare.warmth
        setting = (prepare.python, env, [bool(columns) for columns in prepare.terminals], warmth.data)
        if warmth.steps and setting != self._made_for:
            self.discard()
            self._made_for, self._unfit = setting, set()
        cut = next((index for index, step in enumerate(warmth.steps) if step in self._unfit), None)
        steps = warmth.steps[:cut]
        if not steps:
            ready(None, note)
            return
        if self.template and warmth.exact and not set(self.template.steps) <= set(steps):
            self.discard()
        try:
            template = self._template = self.template or Template(self._loop, self._children, prepare, env)
        except OSError:
            ready(None, note)  # a cold start meets the same error, and explains it
            return
        missing = [step for step in steps if step not in template.steps]

        def answered(answer: Message | int) -> None:
            if isinstance(answer, int) and answer in _KILLED_FROM_OUTSIDE:
                failed(_lost(answer))
                return
            done, problem = answer if isinstance(answer, Preloaded) else (0, "ended the interpreter")
            if not problem:
                template.steps += missing
                ready(template, note)
                return
            self._unfit.add(missing[done])
            self.discard()
            self.warm_up(prepare, env, ready, failed, f"{missing[done]} was not preloaded: it {problem}")

        if missing:
            template.preload(Preload(warmth._replace(steps=missing), prepare.program, prepare.cwd), answered)
        else:
            ready(template, note)

    def fork(
        self,
        template: Template,
        controls: list[socket.socket],
        keep: bool,
        forked: Callable[[int], object],
        failed: Callable[[str], object],
    ) -> None:
        """Calls `forked` with each rank's pid in turn. The caller closes the control sockets."""
        size = max(1, min(MAX_DESCRIPTORS, self._children.user_limit[0] - 16))
        batch, rest = controls[:size], controls[size:]

        def answered(answer: Message | int) -> None:
            for pid in answer.pids if isinstance(answer, Forked) else ():
                forked(pid)
            self._children.expect_adoptions(False)
            if not isinstance(answer, Forked):
                failed(_lost(answer))
            elif answer.error:
                failed(too_many_processes(answer.error))
            elif rest:
                self.fork(template, rest, keep, forked, failed)

        if not template.alive:
            failed(_lost(None))
            return
        self._children.expect_adoptions(True)
        template.fork([control.fileno() for control in batch], not keep and not rest, answered)

    def discard(self) -> None:
        if self._template:
            self._template.kill()
            self._template = None


def _lost(status: object) -> str:
    how = f"was killed by signal {-status}" if isinstance(status, int) and status < 0 else "ended"
    return f"the process that holds the imports {how}. If memory is short, free some; else try --cold."
