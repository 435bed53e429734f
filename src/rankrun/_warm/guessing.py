"""Imports in a template what no scout of this job has asked for, and sees that no such guess can do harm.

guess     is known from                               and is made safe by
a part    the first import of an unfit library        the scout that imports that library
ahead     what branches imported in an earlier run    the branches' scouts, or their collection
next      what a branch imported in an earlier run    its next scout, which it would otherwise cost
late      what ranks imported in an earlier run       the rank, which can undo it
"""

import os
from collections.abc import Sequence

from rankrun._warm import sandbox, scout, settings
from rankrun._warm.memory import AHEAD, EARLY, LATE, NEXT, Lesson
from rankrun._warm.origins import top
from rankrun._warm.settings import NO_CHANGES, Changes, Settings
from rankrun._warm.step import Step
from rankrun._warm.stock import PART, Stock
from rankrun._warm.taint import Part
from rankrun._warm.verifying import Verifier

_MOST_MISSES = 3  # runs in a row that load a late import for nothing
_MOST_WRONG_PARTS = 2  # of one library; each has cost a template, and more would follow


def import_parts(
    stock: Stock,
    parts: list[Part],
    under: Settings,
    out: Sequence[Step],
    changes: Changes = NO_CHANGES,
    reason: str = PART,
) -> None:
    """`changes` are what the program has done by then, beyond its settings."""
    lessons = [stock.memory.lesson(part.modules[0]) for part in parts]
    right = [part for part, it in zip(parts, lessons, strict=True) if not (it and (it.why or it.in_branch))]
    if len(parts) - len(right) > _MOST_WRONG_PARTS:
        return
    with stock.under(under, out):
        for modules, variables in right:
            here = settings.current().with_variables(variables)
            if wanted := [
                name for name in modules if stock.lacks(name) and not stock.memory.unfit(name, here)
            ]:
                settings.adopt(here)
                step, _ = stock.record(wanted, (), reason)
                if objection := step.objection(changes, ()):
                    stock.found_wrong(step, f"the program {objection} before it")


def import_ahead(stock: Stock, under: Settings, first: Sequence[str] = ()) -> None:
    """Imports in the trunk what its branches will want."""
    lessons = {name: Lesson(name, AHEAD) for name in first} | {it.module: it for it in stock.memory.lessons()}
    for module, lesson in lessons.items():
        if lesson.kind == AHEAD and not (lesson.why or lesson.in_branch) and stock.lacks(module):
            unfit = stock.memory.unfit(module, under)
            parts = unfit.parts if unfit else [Part([module], lesson.variables or {})]
            import_parts(stock, parts, under, stock.shelf.hidden, reason=PART if unfit else AHEAD)
    import_late(stock, under, for_branches=True)


def import_next(stock: Stock, package: str) -> list[Step]:
    """Imports in a branch, under the settings of the moment, the rest of what it wanted of this package."""
    return [
        stock.record([lesson.module], (), EARLY)[0]
        for lesson in stock.memory.lessons()
        if lesson.kind == NEXT and not (lesson.why or lesson.missed) and top(lesson.module) == package
        if stock.lacks(lesson.module) and not stock.memory.unfit(lesson.module, settings.current())
    ]


def check_next(stock: Stock, guessed: Sequence[Step], seen: scout.Sighting) -> None:
    """Gives up unless the scout has asked for each in turn, and then never guesses that one again."""
    run = stock.request.rank.variables.get("RANKRUN_RUN_ID", "")
    for step in guessed:
        if (index := stock.shelf.steps.index(step)) not in seen.out or index in seen.lent:
            stock.memory.learn(Lesson(step.root, NEXT, missed=[run]))
            stock.give_up(step)


def import_late(stock: Stock, origin: Settings, *, for_branches: bool = False) -> None:
    lessons = [
        it for it in stock.memory.lessons() if it.kind == LATE and not it.why and stock.lacks(it.module)
    ]
    if for_branches:  # the rest may need what only a branch has
        lessons = [it for it in lessons if top(it.module) in stock.shelf.owners and not it.in_branch]
    if not lessons:
        return
    run = stock.request.rank.variables.get("RANKRUN_RUN_ID", "")
    with stock.under(origin, stock.shelf.hidden):
        for lesson in lessons:
            unfit, missed = (
                stock.memory.unfit(lesson.module, settings.current()),
                sorted({*lesson.missed, run}),
            )
            if len(missed) > _MOST_MISSES:
                stock.memory.forget(lesson.module)
            elif unfit and not (unfit.for_one_rank and stock.serves_one_rank):
                stock.reasons[lesson.module] = unfit.why
            elif stock.lacks(lesson.module):
                _import_lesson(stock, lesson._replace(missed=missed))


def check_unconfirmed(stock: Stock, origin: Settings, confirmed: Sequence[Step]) -> None:
    """Gives up for a step that a rank could find wrong without being able to undo it, or is sure to."""
    if set(stock.shelf.hidden) <= set(confirmed):
        return
    plan = stock.request.plan
    # A series of functions would lose its template at each call that needs less than the one before.
    is_series = plan.rehearse and not plan.collect
    with stock.under(origin, confirmed):
        for step in stock.shelf.hidden:
            lesson = stock.memory.lesson(step.root)
            changes = settings.changes(step.settings, settings.current())
            changes = changes.union(lesson.changes if lesson and lesson.kind == LATE else NO_CHANGES)
            if not (step.can_be_redone or is_series):
                stock.found_wrong(step, "no scout has come to it")
            # A part is imported under settings that its library has yet to make.
            if step.reason != PART and (objection := step.objection(changes, stock.request.rank.variables)):
                stock.found_wrong(step, f"the program {objection} before {lesson.where if lesson else 'it'}")
            stock.shelf.bring_out(step, with_effects=False)


def _import_lesson(stock: Stock, lesson: Lesson) -> None:
    step, _ = stock.record([lesson.module], (), LATE)
    step.lazily, step.is_trusted = lesson.lazily, lesson.is_trusted
    objection = step.objection(lesson.changes, stock.request.rank.variables)
    why = f"the program {objection} before {lesson.where}" if objection else ""
    # torch._dynamo brings triton, and only a variable of triton's own could make that guess fatal.
    if step.libraries and not lesson.is_trusted:
        why = why or "its native code is loaded late"
    elif not (why or lesson.is_trusted or lesson.is_proven or _can_redo(stock, step)):
        why = "it could not be imported a second time, after a wrong guess"
    stock.memory.learn(lesson._replace(why=why, is_proven=True))
    if why:
        stock.give_up(step)


def _can_redo(stock: Stock, step: Step) -> bool:
    """Tries, in a fork, what a rank would do after a wrong guess. A second registration often raises."""

    def trial(report: int) -> None:
        others = [other for other in stock.shelf.out if other is not step]
        stock.shelf.put_away()
        for other in stock.shelf.with_needs(others):
            stock.shelf.bring_out(other, with_effects=False)
        settings.adopt(step.settings)
        stock.shelf.drop(step)
        scout.silence()
        sandbox.enter([1, 2, report])
        Verifier(stock.recorder, ()).start()
        try:
            __import__(step.root)
        except Exception:
            os.write(report, b"no")

    return not scout.in_child(trial)
