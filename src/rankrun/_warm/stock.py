"""What one template holds, and the few things that all stages of its planning do with that.

The first template is the *trunk*. A *branch* is its fork, and holds what not all ranks or jobs can share: the
libraries that read one rank's variables, or collected tests.

An import cannot be taken back in a template. So one that has done a wrong import gives up, having remembered
why, and the agent starts another.
"""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rankrun._environ.job_variables import RANK_VARIABLES
from rankrun._warm import settings
from rankrun._warm.memory import AHEAD, EARLY, Lesson, Memory
from rankrun._warm.origins import LIBRARY, Origins, identity, namespace
from rankrun._warm.recording import Recorder
from rankrun._warm.settings import NO_CHANGES, Changes, Settings
from rankrun._warm.shelf import Shelf
from rankrun._warm.step import Step
from rankrun._warm.taint import ImportGraph
from rankrun._wire.template_messages import AGAIN, ANEW, Preload, Preloaded

PINNED, PART = "pinned", "part"  # a step's other reasons, beside a lesson's kinds


class GiveUp(Exception):
    """This template must not serve. It carries the answer to the agent."""


class Stock:
    def __init__(self) -> None:
        self.shelf = Shelf()
        self.recorder = Recorder(self.shelf, Origins())
        self.request: Preload  # the latest
        self.memory: Memory  # of its program
        self.base: Settings  # the template's own, with none of a rank's
        self.trunk: list[Step] | None = None  # in a branch, the steps that it was forked with
        self.collected = False  # it is a branch that has collected tests
        self.reasons: dict[str, str] = {}  # for each module that it has had to leave to the ranks

    @property
    def is_branch(self) -> bool:
        return self.trunk is not None

    @property
    def serves_one_rank(self) -> bool:
        return self.is_branch and not self.collected

    @property
    def of_a_rank(self) -> set[str]:
        """The variables that not all ranks of the trunk share."""
        return {*RANK_VARIABLES, *self.request.differing}

    def rank_settings(self) -> Settings:
        """Gives the settings with which the request's rank begins."""
        rank = self.request.rank
        cpus = rank.variables.get("RANKRUN_CPUS")
        return self.base.with_variables(rank.variables)._replace(
            argv=self.request.program._replace(args=rank.args).argv(),
            cpus=sorted(map(int, cpus.split(","))) if cpus else self.base.cpus,
        )

    def depends(self, read: Collection[str]) -> dict[str, str | None]:
        """Gives what a rank's variables must be, for it to be forked from this branch."""
        if self.trunk is None:
            return {}
        steps = [step for step in self.shelf.steps if step not in self.trunk or step in self.shelf.out]
        names = {*read, *(name for step in steps for name in step.variables)} - {"PYTEST_CURRENT_TEST"}
        names.update(() if self.collected else ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        return {name: self.request.rank.variables.get(name) for name in names}

    def lacks(self, module: str) -> bool:
        is_loaded = module in self.shelf.owners or module in sys.modules
        return not is_loaded and self.recorder.origins.of(module) == LIBRARY

    @contextmanager
    def under(self, wanted: Settings, out: Sequence[Step]) -> Iterator[None]:
        """Brings out these steps and takes on these settings, for a while."""
        before = settings.current()
        for step in self.shelf.with_needs(out):
            self.shelf.bring_out(step, with_effects=False)
        settings.adopt(wanted)
        yield
        self.shelf.put_away()
        settings.adopt(before)

    def record(self, modules: Sequence[str], names: Sequence[str], reason: str) -> tuple[Step, ImportGraph]:
        """Imports under the settings of the moment. Gives up if that leaves this template unfit to fork."""
        step, graph = self.recorder.record(
            modules, names, self.of_a_rank, for_one_rank=self.serves_one_rank, any_code=reason == PINNED
        )
        step.reason, step.job = reason, self.request.job
        if self.request.visit:
            files = [namespace(module).get("__file__") for module in step.modules.values()]
            step.code = {file: identity(file) for file in (*files, *step.libraries) if isinstance(file, str)}
        unfit = graph.verdict()
        if unfit and reason != PINNED and not (unfit.for_one_rank and self.serves_one_rank):
            self.memory.learn_unfit(step.root, unfit, step.settings)
            self.give_up(step)
        return step, graph

    def found_wrong(self, step: Step, why: str, stamp: str = "", changes: Changes = NO_CHANGES) -> NoReturn:
        """Gives up. If a new template would import the step in the same way, that one must not."""
        if step.job == self.request.job:
            kind = EARLY if step.reason == EARLY else AHEAD
            lesson = (self.memory.lesson(step.root) or Lesson(step.root, kind))._replace(stamp=stamp)
            if self.trunk is not None and step in self.trunk:
                self.memory.learn(lesson._replace(in_branch=True))
            else:
                self.memory.learn(lesson._replace(why=why, changes=lesson.changes.union(changes)))
        self.give_up(step)

    def give_up(self, step: Step | None = None) -> NoReturn:
        """Asks for a new branch if the step is this branch's own, and else for a new trunk."""
        is_own = self.trunk is not None and step is not None and step not in self.trunk
        raise GiveUp(Preloaded(AGAIN if is_own else ANEW))

    def keep_collection(self) -> None:
        """Makes all that a collection has imported or changed a part of this branch, but its rank's own."""
        self.shelf.leave_out()
        here, given = settings.current(), self.request.rank.variables
        variables, native = (
            {name: it for name, it in now.items() if name not in given}
            | {name: old[name] for name in given.keys() & old}
            for now, old in zip(here[:2], self.base[:2], strict=True)
        )
        self.base = here._replace(variables=variables, native_variables=native, cpus=self.base.cpus)
        settings.adopt(self.base)
        self.collected = True
