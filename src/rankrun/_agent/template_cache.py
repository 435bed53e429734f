"""Keeps a template while it fits, and preloads less when it must."""

import signal
import socket
from collections.abc import Callable

from rankrun._agent.children import Children
from rankrun._agent.runtime import NodeRuntime
from rankrun._agent.template_process import Template
from rankrun._base.errors import too_many_processes
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Message, NotPreloaded, Prepare
from rankrun._wire.peer import MAX_DESCRIPTORS
from rankrun._wire.template_messages import Fork, Forked, Preload, Preloaded

_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

# Takes the template, or None for a cold start, and why less was preloaded than planned.
OnReady = Callable[[Template | None, NotPreloaded | None], object]
OnFailure = Callable[[str], object]


class TemplateCache:
    """Holds at most one template, from one attempt to the next."""

    lasting = False  # whether the template will serve other commands

    def __init__(self, loop: Loop, children: Children) -> None:
        self._loop, self._children = loop, children
        self._template: Template | None = None
        self._made_for: object = None
        self._unfit: set[str] = set()

    @property
    def template(self) -> Template | None:
        return self._template if self._template and self._template.alive else None

    @property
    def pids(self) -> set[int]:
        """The processes that outlast an attempt, and that its sweep must spare."""
        return {self.template.pid} if self.template else set()

    def warm_up(
        self,
        prepare: Prepare,
        runtime: NodeRuntime,
        ready: OnReady,
        failed: OnFailure,
        note: NotPreloaded | None = None,
    ) -> None:
        preload = prepare.preload
        setting = (
            runtime.python,
            None if self.lasting else runtime.env,
            [*map(bool, prepare.terminals)],
            preload.data,
        )
        if preload.steps and setting != self._made_for:
            self.forget()
            self._made_for = setting
        cut = next((index for index, step in enumerate(preload.steps) if step in self._unfit), None)
        steps = preload.steps[:cut]
        if not steps:
            ready(None, note)
            return
        if self.template and preload.exact and not set(self.template.steps) <= set(steps):
            self.discard()
        if self.template:
            template = self.template
        else:
            try:
                template = self._template = Template(
                    self._loop, self._children, prepare, runtime, self._parent()
                )
            except OSError:
                ready(None, note)  # a cold start meets the same error, and explains it
                return
        missing = [step for step in steps if step not in template.steps]

        def answered(answer: Message | int) -> None:
            if isinstance(answer, int) and answer in _KILLED_FROM_OUTSIDE:
                failed(_lost(answer))
                return
            done, problem, culprits = (
                answer if isinstance(answer, Preloaded) else Preloaded(0, "ended the interpreter")
            )
            if not problem:
                template.steps += missing
                ready(template, note)
                return
            step = missing[done] if missing else steps[0]
            why = NotPreloaded(step, problem, ended_template=isinstance(answer, int), culprits=culprits)
            self._unfit.add(step)
            self.discard()
            TemplateCache.warm_up(self, prepare, runtime, ready, failed, why)

        if missing or not template.pid:
            template.ask(
                Preload(
                    preload._replace(steps=missing),
                    runtime.program,
                    runtime.folder,
                    prepare.rank_parts,
                    self.lasting,
                ),
                answered,
            )
        else:
            ready(template, note)

    def fork(
        self,
        template: Template,
        controls: list[socket.socket],
        prepare: Prepare,
        forked: Callable[[int], object],
        failed: OnFailure,
    ) -> None:
        """Calls `forked` with each rank's pid in turn. The caller closes the control sockets."""
        size = max(1, min(MAX_DESCRIPTORS, self._children.user_limit[0] - 16))
        batch, rest = controls[:size], controls[size:]

        def answered(answer: Message | int) -> None:
            for pid in answer.pids if isinstance(answer, Forked) else ():
                forked(pid)
            if not isinstance(answer, Forked):
                failed(_lost(answer))
            elif answer.error:
                failed(too_many_processes(answer.error))
            elif rest:
                self.fork(template, rest, prepare, forked, failed)

        if template.alive:
            request = Fork(last=not prepare.keep and not rest, standby=prepare.restarts)
            template.fork([control.fileno() for control in batch], request, answered)
        else:
            failed(_lost(None))

    def end_attempt(self, keep: bool) -> None:
        if self.template and (self.template.busy or not keep):
            self.discard()

    def discard(self) -> None:
        if self._template:
            self._template.kill()
            self._template = None

    def forget(self) -> None:
        """Discards the template, and forgets which steps failed, since they may not do so again."""
        self.discard()
        self._unfit = set()

    def forget_all(self) -> None:
        """Discards every template, since no attempt will follow."""
        self.forget()

    def _parent(self) -> Template | None:
        """The template that a new one is a branch of."""
        return None


def _lost(status: object) -> str:
    how = f"was killed by signal {-status}" if isinstance(status, int) and status < 0 else "ended"
    return f"the process that holds the imports {how}. If memory is short, free some; else try --cold."
