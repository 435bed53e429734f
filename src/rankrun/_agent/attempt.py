"""Runs one attempt at a job on one node.

state       begins with                           and is left by
preparing   Prepare: ports, variables, a template sending Ready, or Refused
ready       that Ready                            Start
warming     Start: the templates import           their answers or standstill; at once for a cold start
running     forks or spawns                       Stop, which also ends the three above
sweeping    Stop: see sweep.py                    sending Closed, after which nothing is sent
"""

import contextlib
import errno
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from rankrun._agent import resources, runtime, standstill, tree
from rankrun._agent.children import Children
from rankrun._agent.rank_process import RankProcess
from rankrun._agent.shims import openmp
from rankrun._agent.streams import InputPipe
from rankrun._agent.sweep import Sweep
from rankrun._agent.template_cache import Sources, TemplateCache
from rankrun._agent.template_process import Template
from rankrun._base.errors import OTHER_BUILD, UsageError, too_many_processes
from rankrun._wire import messages as m
from rankrun._wire.channel import Channel
from rankrun._wire.codec import digest
from rankrun._wire.loop import Loop
from rankrun._wire.rank_messages import RunProgram
from rankrun._wire.template_messages import RankStart

if TYPE_CHECKING:
    from rankrun._agent.door import Door
    from rankrun._agent.leftovers import Leftovers

# Changes with every test, and no library reads it at import, so it must not cost a new template.
_PER_TEST = "PYTEST_CURRENT_TEST"
_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class NodeAttempt:
    def __init__(
        self,
        loop: Loop,
        driver: Channel,
        children: Children,
        templates: TemplateCache,
        prepare: m.Prepare,
        on_closed: "Callable[[Leftovers | None], object]",
    ) -> None:
        self._loop, self._driver, self._children, self._templates = loop, driver, children, templates
        self._prepare, self._on_closed = prepare, on_closed
        self._runtime: runtime.NodeRuntime  # set before the driver hears Ready
        self._late_env: dict[str, str] = {}
        self._warming: standstill.StandstillWatch | None = None
        self._ports: list[socket.socket] = []
        self._ranks: dict[int, RankProcess] = {}
        self._unborn: dict[int, tuple[RunProgram, socket.socket]] = {}
        self._early: deque[tuple[m.Message, bytes]] = deque()
        self._input: InputPipe | None = None
        self._door: Door | None = None
        self._unexported: dict[int, dict[str, str]] = {}
        self._orders: dict[int, RunProgram] = {}  # for the Pythons that commands may run
        self._credit = prepare.window
        self._sweep: Sweep | None = None
        self._refused = False
        self._attachments: list[Callable[[RankProcess], object]] = []
        self._memory_kills = resources.out_of_memory_kills()

    def prepare(self) -> None:
        self._make_ready()
        # Only now, so that the imports run beside the template's start. No rank is started before them.
        try:
            self._attachments = _load(self._prepare.observers)
        except UsageError as error:
            self._refuse(str(error))

    def handle(self, message: m.Message, payload: bytes) -> None:
        if isinstance(message, m.Start):
            self._start(message)
        elif isinstance(message, m.Stop):
            self._stop(message)
        elif isinstance(message, m.Credit):
            self._change_credit(message.size)
        elif isinstance(message, m.Sync):
            for rank in self._ranks.values():
                for pipe in rank.pipes:
                    pipe.drain()
            self._driver.send(message)
        elif self._warming and isinstance(message, m.Signal) and message.signal in _USER_SIGNALS:
            pass  # a new rank would get it before it has a handler, and die
        elif self._warming or self._unborn:
            self._early.append((message, payload))  # a rank must hear RunProgram first
        elif isinstance(message, m.Input):
            if self._input:
                self._input.feed(payload)
        else:
            wanted = getattr(message, "rank", None)
            for rank in self._ranks.values() if wanted is None else filter(None, [self._ranks.get(wanted)]):
                if isinstance(message, m.Release):
                    rank.release()
                elif isinstance(message, m.Signal):
                    # A rank that is on its way out has lost its handlers, and would die of the signal.
                    careful = message.only_if_handled or (rank.ending and message.signal in _USER_SIGNALS)
                    if not careful or tree.handles(rank.pid, message.signal):
                        rank.signal(message.signal)
                else:
                    rank.handle(message, payload)

    def child_ended(self) -> None:
        if self._sweep:
            self._sweep.child_ended()

    def give_notice(self, done: Callable[[], object]) -> bool:
        """Sends SIGTERM now that the driver is gone, if the job asked for that. Returns whether it did."""
        if self._prepare.notice:
            self._on_closed = lambda _: done()
            self._change_credit(sys.maxsize)  # or a rank that prints as it saves would wait for a reader
            self._stop(m.Stop(signal.SIGTERM, self._prepare.notice))
        return bool(self._prepare.notice)

    def abandon(self) -> None:
        for rank in self._ranks.values():
            rank.stop(signal.SIGKILL)

    def _make_ready(self) -> None:
        prepare = self._prepare
        try:
            resources.check_limits(len(prepare.ranks), self._children.limit)
            for port in prepare.ports:
                self._ports.append(resources.reserve_port(prepare.address, port))
        except UsageError as error:
            return self._refuse(str(error))
        runtime.resolve(
            prepare.runtime, prepare.program, self._loop, self._children,
            done=self._resolved, failed=self._refuse, note=lambda text: self._driver.send(m.Notice(text)),
        )  # fmt: skip

    def _refuse(self, why: str) -> None:
        self._refused = True
        self._end_warming()
        if not self._sweep:
            self._driver.send(m.Refused(why))

    def _resolved(self, resolved: runtime.NodeRuntime) -> None:
        if not self._sweep:
            self._runtime, env = resolved, resolved.env
            self._late_env = {_PER_TEST: env.pop(_PER_TEST)} if _PER_TEST in env else {}
            self._templates.begin(self._prepare, resolved)
            self._driver.send(m.Ready([port.getsockname()[1] for port in self._ports]))

    def _start(self, start: m.Start) -> None:
        if self._sweep or self._refused:
            return  # the order crossed a Refused, or waited for the driver's disk until Stop overtook it
        defaults = {name: value for name, value in start.defaults.items() if name not in self._runtime.env}
        lead = self._runtime.relocate
        self._unexported = dict(zip(self._prepare.ranks, start.unexported, strict=False))
        ranks = [
            RankStart(list(map(lead, args)), {**defaults, **self._late_env, **own})
            for args, own in zip(start.args, start.variables, strict=True)
        ]
        if not self._prepare.preload:
            return self._start_ranks(ranks, Sources([]))
        self._warming = standstill.StandstillWatch(
            self._loop, lambda: self._templates.pids, partial(self._start_cold, ranks)
        )
        self._templates.warm_up(
            self._prepare, self._runtime, ranks,
            done=partial(self._start_ranks, ranks), failed=self._refuse, left_out=self._driver.send,
        )  # fmt: skip

    def _start_cold(self, ranks: list[RankStart]) -> None:
        self._templates.discard()
        why = f"an import stood still for {standstill.SECONDS} s when it was done ahead of the ranks"
        self._driver.send(m.Notice(f"the ranks start cold, since {why}. With --cold they need not wait."))
        self._start_ranks(ranks, Sources([], why))

    def _end_warming(self) -> None:
        if self._warming:
            self._warming.cancel()
        self._warming = None

    def _start_ranks(self, ranks: list[RankStart], sources: Sources) -> None:
        self._end_warming()
        numbers = self._prepare.ranks
        if self._sweep:
            return
        if sources.why_cold:
            self._driver.send(m.Imported(numbers[0], [], why=sources.why_cold))
        try:
            if self._runtime.program.kind == "command":
                self._open_door(ranks[0].args)
            for number, (args, variables) in zip(numbers, ranks, strict=True):
                self._start_rank(number, args, variables, is_forked=bool(sources.templates))
        except OSError as error:
            return self._refuse(self._explain(error))
        for template in dict.fromkeys(sources.templates):
            own = deque(
                number for number, it in zip(numbers, sources.templates, strict=True) if it is template
            )
            controls = [self._unborn[number][1] for number in own]
            self._templates.fork(
                template, controls, self._prepare, partial(self._forked, template, own), self._refuse
            )
        self._catch_up()

    def _start_rank(
        self, number: int, args: list[str], variables: dict[str, str], *, is_forked: bool
    ) -> None:
        prepare, python, folder = self._prepare, self._runtime.python, self._runtime.folder
        env = {**self._runtime.env, **variables}
        program = self._runtime.program._replace(args=args)
        words = program.command_line(python)
        rank = RankProcess(number, self._loop, prepare.terminals, self._driver.send, self._output)
        self._ranks[number] = rank
        rank.from_driver[m.GetStack] = partial(_first_look, rank)
        for attach in self._attachments:
            attach(rank)
        stdio = [self._stdin(number), *(pipe.child_end for pipe in rank.pipes)]
        try:
            private = prepare.authkey, self._unexported.get(number, {})
            order = RunProgram(number, program, folder, variables, os.getpid(), prepare.rank_parts, *private)
            if program.kind == "command":
                self._orders[number] = order
                env |= self._door.variables(env) if self._door else {}
                return self._started(rank, self._children.spawn(words, env, folder, stdio))
            control = rank.connect(stdio, self._ports[0].fileno() if number == 0 else None)
            self._unborn[number] = order, control
            if not is_forked:
                spawn = self._children.spawn_helper
                self._born(number, spawn(python, "rank", env, folder, stdio, control.fileno(), words))
        finally:
            for fd in stdio:
                os.close(fd)

    def _open_door(self, args: list[str]) -> None:
        from rankrun._agent import door

        if door.is_wanted([self._runtime.program.target, *args], self._runtime.env, self._runtime.folder):
            self._door = door.Door(self._loop, self._admit)

    def _admit(self, connection: socket.socket) -> None:
        from rankrun._agent import wrapper

        wrapper.admit(connection, self._ranks.values(), self._orders)

    def _stdin(self, number: int) -> int:
        if number != 0 or self._prepare.stdin == "none":
            return os.open(os.devnull, os.O_RDONLY)
        if self._prepare.stdin == "inherit":
            return os.dup(0)
        self._input = InputPipe(self._loop, lambda size: self._driver.send(m.Credit(size)))
        return self._input.child_end

    def _forked(self, template: Template, numbers: deque[int], pid: int) -> None:
        number = numbers.popleft()
        # Each rank would have printed this when it did the imports itself.
        for stream, data in template.output.items():
            if data:
                self._output(number, stream, bytes(data))
        self._born(number, pid)
        self._catch_up()

    def _born(self, number: int, pid: int) -> None:
        order, control = self._unborn.pop(number)
        control.close()
        self._ranks[number].tell(order)
        self._started(self._ranks[number], pid)

    def _catch_up(self) -> None:
        while self._early and not self._unborn:
            self.handle(*self._early.popleft())

    def _started(self, rank: RankProcess, pid: int) -> None:
        rank.pid, rank.alive = pid, True
        self._driver.send(m.Started(rank.rank, pid))
        self._children.watch(pid, partial(self._ended, rank))

    def _ended(self, rank: RankProcess, status: int) -> None:
        if rank.rank == 0:
            self._ports[0].close()  # it may be listening, and a late peer should be refused
        self._driver.send(rank.ended(status, self._has_run_out_of_memory, self._children.memory))

    def _has_run_out_of_memory(self) -> bool:
        return resources.out_of_memory_kills() > self._memory_kills

    def _explain(self, error: OSError) -> str:
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            return too_many_processes(str(error.strerror))
        program = self._runtime.program
        name = program.target if program.kind == "command" else self._runtime.python
        cure = {
            errno.ENOENT: "Check the name, PATH and any #! line.",
            errno.EACCES: "Make it executable with chmod +x.",
            errno.ENOEXEC: "Give it a #! line, or name its interpreter before it.",
            errno.E2BIG: "Pass long values in a file.",
        }.get(error.errno or 0, "Run fewer ranks, or raise the limit (ulimit -a).")
        return f"cannot run {name} ({error.strerror}). {cure}"

    def _output(self, rank: int, stream: int, data: bytes) -> None:
        self._driver.send(m.Output(rank, stream), data)
        self._change_credit(-len(data))

    def _change_credit(self, change: int) -> None:
        """Stops reading the pipes without credit, so that ranks wait as they would for a slow reader."""
        had = self._credit > 0
        self._credit += change
        if had != (self._credit > 0):
            for rank in self._ranks.values():
                for pipe in rank.pipes:
                    pipe.flow(not had)

    def _stop(self, order: m.Stop) -> None:
        if not self._sweep:
            self._end_warming()
            self._templates.end_attempt(self._prepare.keep)
            while self._unborn:
                self._unborn.popitem()[1][1].close()
            ranks = list(self._ranks.values())
            self._sweep = Sweep(
                self._loop, self._children, lambda: self._templates.pids, ranks, self._close,
                self._prepare.script_log,
            )  # fmt: skip
            if order.succeeded and (terms := self._prepare.leftovers):
                return self._sweep.wait(terms.wait, partial(self._let_go, terms))
        self._sweep.stop(order)

    def _let_go(self, terms: m.KeepLeftovers, processes: list[tree.Process]) -> None:
        from rankrun._agent.leftovers import Leftovers

        ranks = list(self._ranks.values())
        for rank in ranks:
            for pipe in rank.pipes:
                pipe.drain()
        self._finish([], Leftovers(self._loop, self._children, terms, ranks, processes, self._loop.stop))

    def _close(self, survivors: list[int]) -> None:
        for rank in self._ranks.values():
            rank.close()
        self._finish(survivors, None)

    def _finish(self, survivors: list[int], leftovers: "Leftovers | None") -> None:
        for port in self._ports:
            port.close()
        if self._input:
            self._input.close()
        if self._door:
            self._door.close()
        self._driver.send(m.Closed(survivors, leftovers.news if leftovers else None))
        self._on_closed(leftovers)
        openmp.remove_registrations()


def _load(observers: list[m.ObserverParts]) -> list[Callable[[RankProcess], object]]:
    """Imports the observers' messages, which pass through this agent, and gives their `attach` functions."""
    for parts in filter(lambda parts: parts.messages, observers):
        with contextlib.suppress(ModuleNotFoundError):  # the digest then tells
            import_module(parts.messages)
        if digest(parts.messages) != parts.digest:
            raise UsageError(
                f"its rankrun is another build, with other messages in {parts.messages}. {OTHER_BUILD}"
            )
    return [import_module(parts.agent).attach for parts in observers if parts.agent]


def _first_look(rank: RankProcess, question: m.GetStack) -> None:
    """Makes the rank's sampler at the first question, since most ranks are never looked at."""
    from rankrun._agent.stack_sampler import StackSampler

    StackSampler(rank).look(question)
