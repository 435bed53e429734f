"""Gets a template ready for one job, by looking ahead: it imports what one scout after another finds missing.

Before that comes the `review`, and after it the `guessing`. A scout ends in one of these ways:

    it finds                                   the trunk then                      a branch then
    a library missing                          imports it                          the same
      that reads a rank's variables            imports its parts, and branches     imports it
      that no fork can share                   imports its parts                   the same
      that was wrong in this program before    looks no further                    the same
    a preloaded library wrong                  gives up                            the same
    a question for a GPU's driver              has a child ask it                  the same
    an effect, or its time over                is ready, unless ranks may differ   is ready
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rankrun._environ.job_variables import NEW_FOR_EACH_JOB, RANK_VARIABLES
from rankrun._rank.program import load, run_main
from rankrun._warm import guessing
from rankrun._warm.learning import WORTH_SHARING, Outlook
from rankrun._warm.memory import AHEAD, EARLY, LATE, NEXT, Lesson, Memory
from rankrun._warm.origins import stamp_of, top
from rankrun._warm.review import Review
from rankrun._warm.scout import ASKED, ENDED, IMPATIENT, MISSING, UNABLE, WRONG, Mission, Sighting, send_scout
from rankrun._warm.settings import Settings
from rankrun._warm.shims import device_count
from rankrun._warm.step import Step
from rankrun._warm.stock import Stock
from rankrun._warm.taint import ImportGraph, Part, Unfit
from rankrun._wire.template_messages import BRANCH, READY, Preload

_MOST_SCOUTS = 200


class Planner:
    def __init__(self) -> None:
        self.stock = Stock()
        self.outlook: Outlook  # for the next ranks
        self._review: Review | None = None
        self._planned: object = None  # the situation of the last job
        self._version: object = None  # of the memory then
        self._confirmed: list[Step] = []  # that the last scout asked for
        self._shown: list[Step] = []  # that it found in sys.modules
        self._guessed: list[Step] = []  # that the next scout must ask for
        self._may_show = True
        self._own_files: list[str] = []  # that it ran
        self._tainted: set[str] = set()  # the modules that only this branch may have
        self._set_here: dict[str, str] = {}  # the variables that they have set to constants
        self._fault = ""  # why they are tainted

    def prepare(self, request: Preload) -> str:
        """Returns READY, or BRANCH: for a trunk to fork some, or for a branch to collect. Raises GiveUp."""
        stock, plan = self.stock, request.plan
        stock.request = request
        if not self._review or plan.name != stock.memory.name:
            stock.memory = Memory(plan.name)
        self._review = self._review or Review(stock)
        self._review.run()
        if self._planned and stock.memory.version() != self._version:
            for step in stock.shelf.hidden:
                if (lesson := stock.memory.lesson(step.root)) and lesson.why:  # a rank has found it wrong
                    stock.give_up(step)
        if plan.collect and not stock.collected:
            if not stock.is_branch:
                guessing.import_ahead(stock, stock.rank_settings(), plan.guesses)
            return BRANCH
        is_same = self._situation() == self._planned
        if stock.collected:
            if not is_same:
                self._finish(stock.rank_settings(), "the test has begun")
        # The same script may do otherwise this time, since it may find a checkpoint, say.
        elif not is_same or (stock.shelf.hidden and not plan.rehearse):
            if (last := self._look_ahead(is_same=is_same)) is None:
                return BRANCH
            if last.what:
                end = last.what if last.kind == UNABLE else f"{last.where or 'the program'} {last.what}"
                self._finish(last.settings, end, impatient=last.what == IMPATIENT)
        self._planned, self._version = self._situation(), stock.memory.version()
        return READY

    def _look_ahead(self, *, is_same: bool) -> Sighting | None:
        """Returns the last scout's sighting, or None if it is for branches to go on."""
        stock, left = self.stock, dict[str, Unfit | None]()
        if not is_same:
            self._may_show, stock.reasons = True, {}
        lessons = stock.memory.lessons()
        for number in range(_MOST_SCOUTS):
            seen = self._scout(left, lessons, only_to_confirm=is_same and not number)
            if self._shown and (seen.kind == WRONG or not set(self._shown) <= set(self._confirmed)):
                # The first was shown an earlier job's. After that, the program must have looked for them.
                self._may_show = not number
            elif seen.kind == ASKED and self._answer(seen):
                continue
            elif seen.kind == WRONG:
                step = next(step for step in stock.shelf.steps if step.root == seen.module)
                why = f"the program {seen.what} before {seen.where or 'that'}"
                stock.found_wrong(step, why, stamp_of(seen.own_files), seen.changes)
            elif (outcome := self._supply(seen, left) if seen.kind == MISSING else ENDED) != MISSING:
                if outcome == ENDED and (
                    stock.is_branch or not self._confirmed or not self._may_differ(seen)
                ):
                    break
                guessing.import_ahead(stock, seen.settings)
                for step in stock.shelf.steps:  # or each branch would make these copies for itself
                    stock.recorder.loaded.add(step.modules)
                return None
        return seen._replace(what=f"imports {seen.module}") if seen.kind == MISSING else seen

    def _scout(
        self, left: dict[str, Unfit | None], lessons: list[Lesson], *, only_to_confirm: bool
    ) -> Sighting:
        stock, known = self.stock, self._confirmed
        self._shown = known if self._may_show else []
        given, ends_there = stock.request.rank.variables, only_to_confirm and bool(known)
        awaited = {it.module for it in lessons if it.kind == EARLY and not (it.why or it.in_branch)}
        is_patient = not awaited <= stock.shelf.owners.keys()
        late = [it.module for it in lessons if it.kind == LATE and not it.why]
        guessed = {top(module) for module in late if module not in stock.shelf.owners}
        mission = Mission(
            self._program(), given, stock.of_a_rank, self._shown, left, known, ends_there, is_patient, guessed
        )
        with stock.under(stock.rank_settings(), ()):
            seen = send_scout(stock.recorder, mission)
        guessing.check_next(stock, self._guessed, seen)
        self._guessed = []
        for step in (stock.shelf.steps[index] for index in seen.lent):
            # It was imported for a program with another order of imports, which a new template will follow.
            if not (step.may_lend or step.job == stock.request.job or stock.request.plan.rehearse):
                stock.give_up(step)
            step.may_lend = True
        steps = (stock.shelf.steps[index] for index in seen.out)
        self._confirmed = [step for step in steps if step not in stock.shelf.out]
        self._own_files = seen.own_files if seen.what or seen.kind != ENDED else self._own_files
        return seen

    def _answer(self, seen: Sighting) -> bool:
        with self.stock.under(seen.settings, self._confirmed):
            return device_count.find_out(seen.module)

    def _may_differ(self, seen: Sighting) -> bool:
        """Whether another rank may come to the same imports under other settings."""
        return self.stock.request.has_peers and (seen.by_rank or self.stock.request.is_uneven)

    def _supply(self, seen: Sighting, left: dict[str, Unfit | None]) -> str:
        """Imports what a scout has missed, or what can be shared of it. MISSING asks for another scout."""
        stock, module = self.stock, seen.module
        lesson, unfit = self._lesson_for(seen), stock.memory.unfit(module, seen.settings)
        if lesson and lesson.why:
            stock.reasons[module] = lesson.why
            return ENDED
        if lesson and lesson.in_branch and not stock.is_branch:
            return BRANCH
        if unfit and not (unfit.for_one_rank and stock.is_branch):
            guessing.import_parts(stock, unfit.parts, seen.settings, self._confirmed, seen.changes)
            if unfit.for_one_rank:
                return BRANCH
            stock.reasons[module] = unfit.why
            left[module] = unfit
            return MISSING
        with stock.under(seen.settings, self._confirmed):
            step, graph = stock.record([module], seen.names, EARLY)
            if stock.is_branch and module in step.modules:
                self._guessed = guessing.import_next(stock, top(module))
        if module in step.modules:
            self._confirmed = stock.shelf.with_needs([*self._confirmed, step])
        else:
            left[module] = None
        if stock.is_branch:
            self._teach_trunk(step, graph)
            self._teach_branches(step, seen)
        return MISSING

    def _lesson_for(self, seen: Sighting) -> Lesson | None:
        """Gives the lesson on a missing module, unless an edit of the program may have removed its cause."""
        lesson = self.stock.memory.lesson(seen.module)
        if not lesson or not (lesson.why or lesson.in_branch) or lesson.stamp == stamp_of(seen.own_files):
            return lesson
        if lesson.changes.patched and lesson.changes.patched == seen.changes.patched:
            return lesson
        if not lesson.why and (self.stock.is_branch or self._may_differ(seen)):
            return lesson
        self.stock.memory.forget(seen.module)
        return None

    def _teach_trunk(self, step: Step, graph: ImportGraph) -> None:
        """Remembers what of a branch's import the next trunk can do for all ranks."""
        self._tainted = graph.tainted(self._tainted)
        parts = graph.parts(self._tainted) if step.root in self._tainted else [Part([step.root], {})]
        parts = [Part(modules, self._set_here | variables) for modules, variables in parts]
        self._set_here |= {
            name: it for by, name, it in graph.writes if by in self._tainted and it is not None
        }
        unfit, lesson = graph.verdict(), self.stock.memory.lesson(step.root)
        if unfit or step.root in self._tainted:
            self._fault = why = unfit.why if unfit else self._fault
            self.stock.reasons[step.root] = why
        elif lesson and lesson.in_branch:
            self.stock.reasons[step.root] = "the ranks come to it with different settings"
        for modules, variables in parts if step.seconds >= WORTH_SHARING / 4 else ():
            for module in modules:
                if module in graph.completed and not self.stock.memory.lesson(module):
                    order = len(self.stock.shelf.steps) + list(graph.completed).index(module) / 1e6
                    self.stock.memory.learn(Lesson(module, AHEAD, order, variables=variables))

    def _teach_branches(self, step: Step, seen: Sighting) -> None:
        """Remembers an import that follows straight on this branch's last, and so needs no scout."""
        stock = self.stock
        order = stock.shelf.steps.index(step)
        before = stock.shelf.steps[order - 1]
        follows = order > len(stock.trunk or ()) and top(before.root) == top(step.root)
        is_plain = step.root in step.modules and seen.settings == before.change[1] and not seen.by_rank
        if follows and is_plain and step.root in self._tainted and not stock.memory.lesson(step.root):
            stock.memory.learn(Lesson(step.root, NEXT, order))

    def _finish(self, origin: Settings, end: str, *, impatient: bool = False) -> None:
        """Deals with what lies past the scouts' end, and leaves what ranks need to know."""
        stock = self.stock
        guessing.check_unconfirmed(stock, origin, self._confirmed)
        guessing.import_late(stock, origin)
        captures = stock.request.plan.captures
        self.outlook = Outlook(
            stock.memory,
            origin,
            end,
            impatient,
            self._confirmed,
            self._shown,
            stock.reasons,
            stock.request.job,
            captures,
        )

    def _situation(self) -> object:
        """Gives what must be the same for the last job's findings to hold for this one."""
        stock, request, plan = self.stock, self.stock.request, self.stock.request.plan
        given = {name: it for name, it in request.rank.variables.items() if name not in RANK_VARIABLES}
        given.pop("PYTEST_CURRENT_TEST", None)
        if plan.rehearse and not stock.shelf.hidden:  # nothing can be wrong, and a rank tells what is missing
            plan = plan._replace(data="")
        ranks = request.rank.args, given, request.has_peers, request.is_uneven
        shared = {name: it for name, it in request.env.items() if name not in NEW_FOR_EACH_JOB}
        place = request.cwd, shared, request.visit, stamp_of(self._own_files)
        return plan, request.program, ranks, place, stock.memory.version()

    def _program(self) -> Callable[[Callable[[str], NoReturn]], object]:
        request = self.stock.request
        if request.plan.rehearse:
            return partial(load(request.plan.rehearse), request.plan)
        return lambda _: run_main(request.program._replace(args=request.rank.args))
