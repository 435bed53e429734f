"""Keeps a node's templates from one attempt to the next, and finds for each rank the one to fork it from.

There is one trunk, and it may have branches (see _warm/stock.py). The templates decide what they import.
This asks them, and replaces each that gives up.
"""

import os
import signal
import socket
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

from rankrun._agent.children import Children, find_program
from rankrun._agent.runtime import NodeRuntime
from rankrun._agent.template_process import Template
from rankrun._base.errors import too_many_processes
from rankrun._environ.job_variables import RANK_VARIABLES, differing
from rankrun._model.program import PreloadPlan
from rankrun._wire import template_messages as t
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Message, NotPreloaded, Prepare
from rankrun._wire.peer import MAX_DESCRIPTORS

_KILLED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_MOST_TRIES = 24  # each has taught the next something
_SPARE_BRANCHES = 8  # that no rank of this job is forked from

OnFailure = Callable[[str], object]
# Yields requests to several templates, and is sent all their answers or exit statuses.
_Search = Generator[list[tuple[Template, t.Preload]], list[Message | int], "Sources"]


class Sources(NamedTuple):
    """Where a job's ranks come from."""

    templates: list[Template]  # one for each rank, or none for a cold start
    why_cold: str = ""


class _Killed(Exception):
    """Something from outside has killed a template."""


class TemplateCache:
    def __init__(self, loop: Loop, children: Children) -> None:
        self.visit = 0  # counts the commands of an agent that is kept
        self._loop, self._children = loop, children
        self._trunk: Template | None = None
        self._branches: list[Template] = []  # the latest to have served comes last
        self._started_for: object = None
        self._branched_for: object = None
        self._unfit: set[object] = set()  # of a plan's modules, or its collection
        self._jobs = 0

    @property
    def trunk(self) -> Template | None:
        return self._trunk if self._trunk and self._trunk.alive else None

    @property
    def pids(self) -> set[int]:
        """The processes that outlast an attempt, and that its sweep must spare."""
        return {template.pid for template in self._all() if template.alive}

    def begin(self, prepare: Prepare, runtime: NodeRuntime) -> None:
        """Starts the trunk if it is needed, so that it boots while the driver gathers the other nodes."""
        python = find_program(runtime.python, os.get_exec_path(runtime.env)) or runtime.python
        # A kept trunk judges other variables itself, by what it has read.
        judges = self.visit or (prepare.preload and prepare.preload.judges_variables)
        setting = python, None if judges else runtime.env, [*map(bool, prepare.terminals)]
        if prepare.preload and setting != self._started_for:
            self.forget_all()
            self._started_for = setting
        if prepare.preload and not self.trunk:
            self.discard()
            trunk = Template(self._loop, self._children, prepare.terminals)
            if trunk.spawn(runtime):  # a cold start meets the same error, and explains it
                self._trunk = trunk

    def warm_up(
        self,
        prepare: Prepare,
        runtime: NodeRuntime,
        ranks: list[t.RankStart],
        *,
        done: Callable[[Sources], object],
        failed: OnFailure,
        left_out: Callable[[NotPreloaded], object],
    ) -> None:
        search = self._search(prepare, runtime, ranks, left_out)

        def advance(answers: Any) -> None:
            try:
                requests = search.send(answers)
            except StopIteration as end:
                done(end.value)
            except _Killed as lost:
                failed(_lost(lost.args[0]))
            else:
                _ask_all(requests, advance)

        advance(None)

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
            for pid in answer.pids if isinstance(answer, t.Forked) else ():
                forked(pid)
            if not isinstance(answer, t.Forked):
                failed(_lost(answer))
            elif answer.error:
                failed(too_many_processes(answer.error))
            elif rest:
                self.fork(template, rest, prepare, forked, failed)

        if self.trunk and template is not self.trunk and not prepare.keep:
            self.trunk.kill()  # it has had its use
        if template.alive:
            request = t.Fork(last=not prepare.keep and not rest, standby=prepare.restarts)
            template.fork([control.fileno() for control in batch], request, answered)
        else:
            failed(_lost(None))

    def end_attempt(self, keep: bool) -> None:
        if not keep or (self._trunk and self._trunk.busy):
            self.discard()
        self._cut([branch for branch in self._branches if branch.busy])

    def end_visit(self) -> None:
        """Keeps only what holds nothing of the user's own, for the next command."""
        self.visit += 1
        self._unfit = set()
        self._cut([branch for branch in self._branches if branch.has_collected])

    def discard(self) -> None:
        for template in self._all():
            template.kill()
        self._trunk, self._branches = None, []

    def forget_all(self) -> None:
        """Discards every template, and forgets what failed, since it may not do so again."""
        self.discard()
        self._unfit = set()

    def _search(
        self,
        prepare: Prepare,
        runtime: NodeRuntime,
        ranks: list[t.RankStart],
        left_out: Callable[[NotPreloaded], object],
    ) -> _Search:
        assert prepare.preload
        self._jobs += 1
        for _ in range(_MOST_TRIES):
            self.begin(prepare, runtime)
            if not (trunk := self.trunk):
                return Sources([], "no template could be started")
            plan = self._fit_part(prepare.preload)
            request = _request(plan, prepare, runtime, ranks, self._jobs, self.visit)
            kind = plan.name, plan.modules, plan.collect and plan.data
            self._cut([branch for branch in self._branches if kind != self._branched_for or not branch.alive])
            self._branched_for = kind
            asked = [trunk]
            answers = [t.Preloaded(t.BRANCH)] if self._branches else (yield [(trunk, request)])
            if _all_say(t.READY, answers):
                return Sources([trunk] * len(ranks))
            ready: list[Template] = []
            while _all_say(t.BRANCH, answers) or _all_say(t.READY, answers):
                sources = [next((it for it in ready if it.serves(rank)), None) for rank in ranks]
                if all(sources):
                    self._cut([it for it in self._branches if it not in ready][:-_SPARE_BRANCHES])
                    self._branches.sort(key=ready.__contains__)
                    return Sources(list(filter(None, sources)))
                wanting = [rank for rank, source in zip(ranks, sources, strict=True) if not source]
                # Only the first collection shows whether the other ranks need their own.
                chosen = self._choose(wanting[:1] if plan.collect and not ready else wanting, trunk, prepare)
                asked = list(chosen)
                answers = yield [(branch, request._replace(rank=rank)) for branch, rank in chosen.items()]
                for branch, answer in zip(asked, answers, strict=True):
                    if isinstance(answer, t.Preloaded) and answer.verdict == t.READY:
                        branch.has_collected = bool(plan.collect)
                        ready.append(branch)
            for template, answer in zip(asked, answers, strict=True):
                if why_cold := self._give_way(template, answer, plan, left_out):
                    self.discard()
                    return Sources([], why_cold)
        self.discard()
        return Sources([], "one template after another met an import that it could not share")

    def _choose(
        self, ranks: list[t.RankStart], trunk: Template, prepare: Prepare
    ) -> dict[Template, t.RankStart]:
        """Gives the ranks the branches that have served their like, and new ones for the rest."""
        chosen: dict[Template, t.RankStart] = {}
        new: list[Template] = []
        for rank in ranks:
            branch = next((it for it in self._branches if it.serves(rank)), None)
            if not branch:
                new.append(branch := Template(self._loop, self._children, prepare.terminals))
            chosen.setdefault(branch, rank)
        self._branches += new
        trunk.branch(new)
        return chosen

    def _give_way(
        self,
        template: Template,
        answer: Message | int,
        plan: PreloadPlan,
        left_out: Callable[[NotPreloaded], object],
    ) -> str:
        """Replaces what has given up. Returns the reason if the ranks must start cold."""
        if isinstance(answer, int):
            if answer in _KILLED_FROM_OUTSIDE:
                raise _Killed(answer)
            problem = "importing them ended the interpreter"
            if template is not self._trunk and plan.collect:
                answer = t.Preloaded(t.AGAIN, left_out=NotPreloaded(plan.collect, "ended the interpreter"))
            else:
                if plan.modules:
                    left_out(NotPreloaded(plan.modules[-1], problem.replace("them", "it or another")))
                return f"the program's libraries were not preloaded: {problem}"
        assert isinstance(answer, t.Preloaded)
        if answer.left_out:
            step = answer.left_out.step
            self._unfit.add((step, plan.data) if step == plan.collect else step)
            left_out(answer.left_out)
        if answer.verdict == t.ANEW:
            self.discard()
        elif answer.verdict == t.AGAIN:
            self._cut([template])
        return answer.why

    def _fit_part(self, plan: PreloadPlan) -> PreloadPlan:
        plan = plan._replace(modules=[module for module in plan.modules if module not in self._unfit])
        return (
            plan._replace(collect="", data="", guesses=[])
            if (plan.collect, plan.data) in self._unfit
            else plan
        )

    def _cut(self, branches: list[Template]) -> None:
        for branch in branches:
            branch.kill()
        self._branches = [branch for branch in self._branches if branch not in branches]

    def _all(self) -> list[Template]:
        return [*filter(None, [self._trunk]), *self._branches]


def _request(
    plan: PreloadPlan, prepare: Prepare, runtime: NodeRuntime, ranks: list[t.RankStart], job: int, visit: int
) -> t.Preload:
    first, *peers = ranks
    uneven = {name for rank in peers for name in differing(rank.variables, first.variables)}
    is_uneven = bool(uneven - (RANK_VARIABLES - {"RANKRUN_CPUS"})) or any(
        it.args != first.args for it in peers
    )
    return t.Preload(
        plan, runtime.program, runtime.folder, runtime.env, prepare.rank_parts,
        first, bool(peers), is_uneven, sorted(uneven), job, visit,
    )  # fmt: skip


def _ask_all(
    requests: list[tuple[Template, t.Preload]], done: Callable[[list[Message | int]], object]
) -> None:
    answers: dict[int, Message | int] = {}

    def answered(index: int, answer: Message | int) -> None:
        answers[index] = answer
        if len(answers) == len(requests):
            done([answers[index] for index in range(len(requests))])

    for index, (template, request) in enumerate(requests):
        template.ask(request, partial(answered, index))


def _all_say(verdict: str, answers: Sequence[Message | int]) -> bool:
    return all(isinstance(answer, t.Preloaded) and answer.verdict == verdict for answer in answers)


def _lost(status: object) -> str:
    how = f"was killed by signal {-status}" if isinstance(status, int) and status < 0 else "ended"
    return f"the process that holds the imports {how}. If memory is short, free some; else try --cold."
