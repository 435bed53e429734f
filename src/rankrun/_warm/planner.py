"""Decides, by looking ahead and from what it remembers, what one template imports for one job.

The first template is the *trunk*. A *branch* is its fork, and holds what not all ranks or jobs can share: the
libraries that read one rank's variables, or collected tests. Both go through these stages:

    review      is this process still what a new one would be?
    pin         import what the plan names, for good
    look ahead  send scouts, and import what each finds missing, until one ends for another reason
    learned     import what ranks have had to import themselves, later than any scout comes

An import cannot be taken back here. So a template that has done a wrong one gives up, having remembered why,
and the agent starts another.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NoReturn

from rankrun._environ.job_variables import RANK_VARIABLES
from rankrun._rank.program import importer, load, run_main
from rankrun._warm import settings
from rankrun._warm.learning import Outlook
from rankrun._warm.memory import AHEAD, EARLY, LATE, Lesson, Memory
from rankrun._warm.origins import LIBRARY, Origins, identity, namespace, top
from rankrun._warm.recording import Recorder
from rankrun._warm.scout import ENDED, IMPATIENT, MISSING, UNABLE, WRONG, Mission, Sighting, send_scout
from rankrun._warm.settings import NO_CHANGES, Settings
from rankrun._warm.shelf import Shelf
from rankrun._warm.startup import Startup
from rankrun._warm.step import Step
from rankrun._warm.taint import ImportGraph, Part
from rankrun._wire.messages import NotPreloaded
from rankrun._wire.template_messages import AGAIN, ANEW, BRANCH, COLD, READY, Preload, Preloaded

PINNED, PART = "pinned", "part"  # a step's other reasons, beside a lesson's kinds
_MOST_MISSES = 3
_MOST_SCOUTS = 200


class GiveUp(Exception):
    """This template must not serve. It carries the answer to the agent."""


class Planner:
    def __init__(self) -> None:
        self.shelf = Shelf()
        self.recorder = Recorder(self.shelf, Origins())
        self.outlook: Outlook
        self.request: Preload
        self.memory: Memory
        self.trunk: list[Step] | None = None  # in a branch, the steps that it was forked with
        self.collected = False  # it is a branch that has collected tests
        self._startup: Startup | None = None
        self._base: Settings  # with none of a rank's own
        self._variables: dict[str, str] = {}  # as the agent last gave them
        self._pinned: list[str] = []
        self._set_by_pinned: set[str] = set()
        self._tainted: set[str] = set()
        self._visit = 0
        self._show = False
        self._shown: list[Step] = []  # those that the last scout found in sys.modules
        self._planned: object = None
        self._version: object = None
        self._confirmed: list[Step] = []
        self._reasons: dict[str, str] = {}

    def prepare(self, request: Preload) -> str:
        """Returns READY, or BRANCH: for a trunk to fork some, or for a branch to collect. Raises GiveUp."""
        self.request, plan = request, request.plan
        if not self._startup or plan.name != self.memory.name:
            self.memory = Memory(plan.name)
        self._review()
        self._pin()
        if plan.collect and not self.collected:
            if self.trunk is None:
                self._guess([Lesson(name, AHEAD) for name in plan.guesses], self.of_rank())
            return BRANCH
        situation = self._situation()
        is_same = situation == self._planned
        if self.collected:
            if not is_same:
                self._finish(self.of_rank(), "the test has begun")
        # A script may do otherwise this time, since it may find a checkpoint, say.
        elif not is_same or (self.shelf.hidden and not plan.rehearse):
            if (sighting := self._look_ahead(is_same=is_same)) is None:
                return BRANCH
            if sighting.what:
                end = f"{sighting.where or 'the program'} {sighting.what}"
                self._finish(
                    sighting.settings,
                    sighting.what if sighting.kind == UNABLE else end,
                    impatient=sighting.what == IMPATIENT,
                )
        self._planned, self._version = self._situation(), self.memory.version()
        return READY

    def note_collected(self) -> None:
        """Makes all that the collection has imported or changed a part of this branch."""
        self.shelf.leave_out()
        here, given = settings.current(), self.request.rank.variables
        variables, native = (
            {name: it for name, it in now.items() if name not in given}
            | {name: old[name] for name in given.keys() & old}
            for now, old in zip(here[:2], self._base[:2], strict=True)
        )
        self._base = here._replace(variables=variables, native_variables=native, cpus=self._base.cpus)
        settings.adopt(self._base)
        self.collected = True

    def depends(self, read: Sequence[str] = ()) -> dict[str, str | None]:
        """Gives what a rank's variables must be, for it to be forked from this branch."""
        if self.trunk is None:
            return {}
        steps = [step for step in self.shelf.steps if step not in self.trunk or step in self.shelf.out]
        names = {*read, *(name for step in steps for name in step.variables)} - {"PYTEST_CURRENT_TEST"}
        names.update(() if self.request.plan.collect else ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        return {name: self.request.rank.variables.get(name) for name in names}

    def of_rank(self) -> Settings:
        """Gives the settings with which the request's rank begins."""
        base, rank = self._base, self.request.rank
        cpus = rank.variables.get("RANKRUN_CPUS")
        return base._replace(
            variables=base.variables | rank.variables,
            native_variables=base.native_variables | rank.variables,
            argv=self.request.program._replace(args=rank.args).argv(),
            cpus=sorted(map(int, cpus.split(","))) if cpus else base.cpus,
        )

    @property
    def of_a_rank(self) -> set[str]:
        return {*RANK_VARIABLES, *self.request.differing}

    def give_up(self, step: Step | None = None) -> NoReturn:
        """Asks for a new branch if the step is this branch's own, and else for a new trunk."""
        is_branches = self.trunk is not None and step is not None and step not in self.trunk
        raise GiveUp(Preloaded(AGAIN if is_branches else ANEW))

    def found_wrong(self, step: Step, why: str, sighting: Sighting | None = None) -> NoReturn:
        """Gives up. If a new template would import the step in the same way, that one must not."""
        if step.job == self.request.job:
            lesson = self.memory.lesson(step.root) or Lesson(
                step.root, EARLY if step.reason == EARLY else AHEAD
            )
            if self.trunk is not None and step in self.trunk:
                self.memory.learn(lesson._replace(in_branch=True))
            elif sighting:
                self.memory.learn(lesson._replace(why=why, stamp=sighting.stamp, changes=sighting.changes))
            else:
                self.memory.learn(lesson._replace(why=why))
        self.give_up(step)

    def _review(self) -> None:
        request = self.request
        if not self._startup:
            for part in request.parts:  # before the program's folder can stand in for a module that they need
                __import__(part)
            self._startup = Startup(request.env, self.recorder.origins)
            self._variables = request.env
            if request.visit:
                self._startup.remember_files()
        if name := min(self._startup.read & {*self.of_a_rank, *request.rank.variables}, default=None):
            raise GiveUp(Preloaded(COLD, why=f"sitecustomize or a .pth file reads {name}"))
        if not self._startup.is_known and self._startup.read:
            raise GiveUp(Preloaded(COLD, why="sitecustomize or a .pth file has an effect, such as a write"))
        is_new_visit, self._visit = self._visit and self._visit != request.visit, request.visit
        if is_new_visit and self._startup.is_stale(request.env, request.cwd):
            self.give_up()
        if is_new_visit and any(
            name in self._set_by_pinned for name, _ in request.env.items() ^ self._variables.items()
        ):
            self.give_up()
        if not self.collected:
            here = settings.current()
            old, self._variables = self._variables, request.env
            settings.carry_over(
                here._replace(variables=old, native_variables=old),
                here._replace(variables=request.env, native_variables=request.env, folder=request.cwd),
            )
            importer.enter(request.program)
            self._base = settings.current()
        for step in self.shelf.steps if is_new_visit else ():
            if any(identity(file) != known for file, known in step.code.items()) or step.moved(step.found):
                self.give_up(step)
        if self._planned and self.memory.version() != self._version:  # a rank may have found one wrong
            for step in self.shelf.hidden:
                if (lesson := self.memory.lesson(step.root)) and lesson.why:
                    self.give_up(step)

    def _pin(self) -> None:
        wanted = self.request.plan.modules
        if not set(self._pinned) <= set(wanted):
            self.give_up()
        rank = self.of_rank()
        for step in () if self.collected else self.shelf.out:
            # What it or a later step has set is no news to it.
            changes, ours = settings.changes(step.settings, rank), self._set_by_pinned
            changes = changes._replace(variables=[name for name in changes.variables if name not in ours])
            if step.objection(changes, self.request.rank.variables):
                self.give_up()
        for module in [module for module in wanted if module not in self._pinned]:
            if self.shelf.hidden or self.trunk is not None:
                self.give_up()
            before = self.of_rank()
            settings.adopt(before)
            step, graph = self._record([module], (), PINNED, any_code=True)
            if unfit := graph.verdict():
                raise GiveUp(Preloaded(ANEW, left_out=NotPreloaded(module, unfit.why)))
            self.shelf.leave_out()
            settings.adopt(self._base._replace(log_handlers=step.change[1].log_handlers))
            settings.carry_over(*step.change)
            for effect in step.effects:
                effect()
            self._set_by_pinned.update(settings.changes(*step.change).variables)
            self._base = settings.current()
            self._pinned.append(module)

    def _look_ahead(self, *, is_same: bool) -> Sighting | None:
        """Returns the last scout's sighting, or None if it is for branches to go on."""
        request, left = self.request, set[str]()
        if not is_same:
            self._show, self._reasons = True, {}
        awaited = [
            lesson.module
            for lesson in self.memory.lessons()
            if lesson.kind == EARLY and not (lesson.why or lesson.in_branch)
        ]
        for number in range(_MOST_SCOUTS):
            known = self._confirmed
            shown, ends_there = known if self._show else [], is_same and not number and bool(known)
            is_patient = not all(module in self.shelf.owners for module in awaited)
            mission = Mission(
                self._program(),
                request.rank.variables,
                self.of_a_rank,
                shown,
                left,
                known,
                ends_there,
                is_patient,
            )
            with self._under(self.of_rank(), ()):
                sighting = send_scout(self.recorder, mission)
            steps = (self.shelf.steps[index] for index in sighting.out)
            self._confirmed = [step for step in steps if step not in self.shelf.out]
            if shown and (sighting.kind == WRONG or not set(shown) <= set(self._confirmed)):
                # The first was shown an earlier job's. After that, the program must have looked for them.
                self._show = not number
            elif sighting.kind == WRONG:
                step = next(step for step in self.shelf.steps if step.root == sighting.module)
                self.found_wrong(
                    step, f"the program {sighting.what} before {sighting.where or 'that'}", sighting
                )
            elif (
                self.trunk is None
                and request.has_peers
                and sighting.kind != MISSING
                and self._may_differ(sighting)
            ):
                self._guess([], sighting.settings)
                return None
            elif sighting.kind == MISSING and (outcome := self._supply(sighting, left)) != ENDED:
                if outcome == BRANCH:
                    return None
            else:
                break
        self._shown = list(shown)
        return sighting._replace(what=f"imports {sighting.module}") if sighting.kind == MISSING else sighting

    def _may_differ(self, sighting: Sighting) -> bool:
        """Whether another rank may come to the same imports under other settings."""
        return bool(self._confirmed) and (sighting.by_rank or self.request.is_uneven)

    def _supply(self, sighting: Sighting, left: set[str]) -> str:
        """Imports what a scout has missed, or as much of it as can be shared."""
        module, out = sighting.module, self._confirmed
        lesson, unfit = self.memory.lesson(module), self.memory.unfit(module)
        if unfit and not (unfit.for_one_rank and self.trunk is not None):
            self._import_parts(unfit.parts, sighting.settings, out)
        if lesson and lesson.why:
            is_patched = lesson.changes.patched and lesson.changes.patched == sighting.changes.patched
            if lesson.stamp == sighting.stamp or is_patched:
                self._reasons[module] = lesson.why
                return ENDED
            self.memory.forget(module)
        if unfit and not unfit.for_one_rank:
            self._reasons[module] = unfit.why
            left.add(module)
            return MISSING
        if self.trunk is None and (unfit or (lesson and lesson.in_branch)):
            self._guess([], sighting.settings)
            return BRANCH
        with self._under(sighting.settings, out):
            step, graph = self._record([module], sighting.names, EARLY)
            self._accept(step, graph)
        if module in step.modules:
            self._confirmed = self.shelf.with_needs([*out, step])
        else:
            left.add(module)
        if self.trunk is not None:
            self._tainted = graph.tainted(self._tainted)
            for part in graph.parts(self._tainted):
                for name in part.modules if step.seconds > 0.02 else ():
                    if not self.memory.lesson(name):
                        self.memory.learn(
                            Lesson(name, AHEAD, len(self.shelf.steps), variables=part.variables)
                        )
            if module not in self._tainted and not lesson:
                self.memory.learn(Lesson(module, AHEAD, len(self.shelf.steps)))
        return MISSING

    def _guess(self, first: list[Lesson], under: Settings) -> None:
        """Imports in the trunk what branches will want. They confirm it before any rank starts."""
        lessons = {lesson.module: lesson for lesson in (*first, *self.memory.lessons())}
        for lesson in lessons.values():
            if (
                lesson.kind == AHEAD
                and not (lesson.why or lesson.in_branch)
                and self._is_wanted(lesson.module)
            ):
                unfit = self.memory.unfit(lesson.module)
                parts = unfit.parts if unfit else [Part([lesson.module], lesson.variables or {})]
                self._import_parts(parts, under, self.shelf.hidden, PART if unfit else AHEAD)
        self._import_late(under, for_branches=True)

    def _import_parts(self, parts: list[Part], under: Settings, out: list[Step], reason: str = PART) -> None:
        with self._under(under, out):
            for modules, variables in parts:
                lesson = self.memory.lesson(modules[0])
                wanted = [name for name in modules if self._is_wanted(name) and not self.memory.unfit(name)]
                if wanted and not (lesson and (lesson.why or lesson.in_branch)):
                    here = settings.current()
                    settings.adopt(_with(here, variables))
                    self._accept(*self._record(wanted, (), reason))
                for step in filter(None, map(self.shelf.owners.get, modules)):
                    step.job = self.request.job

    def _finish(self, origin: Settings, end: str, *, impatient: bool = False) -> None:
        """Deals with the steps that no scout has confirmed, and leaves what ranks need to know."""
        self._check_unconfirmed(origin)
        self._import_late(origin, for_branches=False)
        is_test = self.request.plan.captures
        self.outlook = Outlook(
            self.memory, origin, end, impatient, self._confirmed, self._shown, self._reasons, is_test
        )

    def _check_unconfirmed(self, origin: Settings) -> None:
        given, plan = self.request.rank.variables, self.request.plan
        with self._under(origin, self._confirmed):
            for step in self.shelf.hidden:
                lesson = self.memory.lesson(step.root)
                changes = settings.changes(step.settings, settings.current())
                changes = changes.union(lesson.changes if lesson and lesson.kind == LATE else NO_CHANGES)
                is_guess = (
                    not step.can_be_redone and step.reason != PART and (plan.collect or not plan.rehearse)
                )
                if is_guess:
                    self.found_wrong(step, "the program no longer imports it at its start")
                if step.reason != PART and (objection := step.objection(changes, given)):
                    self.found_wrong(step, f"the program {objection} before it")
                self.shelf.bring_out(step, with_effects=False)

    def _import_late(self, origin: Settings, *, for_branches: bool) -> None:
        lessons = [
            lesson
            for lesson in self.memory.lessons()
            if lesson.kind == LATE and not lesson.why and self._is_wanted(lesson.module)
            if not for_branches or (top(lesson.module) in self.shelf.owners and not lesson.in_branch)
        ]
        with self._under(origin, self.shelf.hidden) if lessons else nullcontext():
            for lesson in lessons:
                unfit = self.memory.unfit(lesson.module)
                if lesson.missed >= _MOST_MISSES:
                    self.memory.forget(lesson.module)
                elif unfit and not (unfit.for_one_rank and self.trunk is not None):
                    self._reasons[lesson.module] = unfit.why
                elif self._is_wanted(lesson.module):
                    self.memory.learn(lesson._replace(missed=lesson.missed + 1))
                    self._import_lesson(lesson)

    def _import_lesson(self, lesson: Lesson) -> None:
        step, graph = self._record([lesson.module], (), LATE)
        self._accept(step, graph)
        objection = step.objection(lesson.changes, self.request.rank.variables)
        if objection or not step.can_be_redone:
            why = f"the program {objection} before it" if objection else "its native code is loaded late"
            self.memory.learn(lesson._replace(why=why))
            self.give_up(step)

    def _record(
        self, modules: Sequence[str], names: Sequence[str], reason: str, *, any_code: bool = False
    ) -> tuple[Step, ImportGraph]:
        self.recorder.serves_one_rank = self.trunk is not None and not self.collected
        step, graph = self.recorder.record(modules, names, self.of_a_rank, any_code=any_code)
        step.reason, step.job = reason, self.request.job
        if self.request.visit:
            files = [namespace(module).get("__file__") for module in step.modules.values()]
            step.code = {file: identity(file) for file in (*files, *step.libraries) if isinstance(file, str)}
        return step, graph

    def _accept(self, step: Step, graph: ImportGraph) -> None:
        """Gives up if the step has left this template unfit to fork."""
        unfit = graph.verdict()
        if unfit and not (unfit.for_one_rank and self.recorder.serves_one_rank):
            self.memory.learn_unfit(step.root, unfit)
            self.give_up(step)

    def _is_wanted(self, module: str) -> bool:
        is_loaded = module in self.shelf.owners or module in sys.modules
        return not is_loaded and self.recorder.origins.of(module) == LIBRARY

    def _situation(self) -> object:
        """Gives what must be the same for the last job's findings to hold for this one."""
        request, plan = self.request, self.request.plan
        given = {name: it for name, it in request.rank.variables.items() if name not in RANK_VARIABLES}
        given.pop("PYTEST_CURRENT_TEST", None)
        if plan.rehearse and not self.shelf.hidden:  # nothing can be wrong, and a rank tells what is missing
            plan = plan._replace(data="")
        ranks = request.rank.args, given, request.has_peers, request.is_uneven
        return plan, request.program, ranks, request.visit, self.memory.version()

    def _program(self) -> Callable[[Callable[[str], NoReturn]], object]:
        plan, program = self.request.plan, self.request.program._replace(args=self.request.rank.args)
        return partial(load(plan.rehearse), plan) if plan.rehearse else lambda _: run_main(program)

    @contextmanager
    def _under(self, wanted: Settings, out: Sequence[Step]) -> Iterator[None]:
        """Brings out these steps and takes on these settings, for a while."""
        before = settings.current()
        for step in self.shelf.with_needs(out):
            self.shelf.bring_out(step, with_effects=False)
        settings.adopt(wanted)
        yield
        self.shelf.put_away()
        settings.adopt(before)


def _with(base: Settings, variables: dict[str, str]) -> Settings:
    return base._replace(
        variables=base.variables | variables, native_variables=base.native_variables | variables
    )
