"""Makes a template what a new one would be for this request, or has it give up.

A template outlasts a job, and with --keep-warm its command too. Meanwhile the user may install a package,
change a variable or go to another folder. Scouts check the imports that they reach; this checks the rest.
"""

from rankrun._environ.job_variables import differing
from rankrun._rank.program import importer
from rankrun._warm import settings
from rankrun._warm.origins import identity
from rankrun._warm.shims.device_count import DeviceCounter
from rankrun._warm.startup import Startup
from rankrun._warm.stock import PINNED, GiveUp, Stock
from rankrun._wire.messages import NotPreloaded
from rankrun._wire.template_messages import ANEW, COLD, Preloaded


class Review:
    def __init__(self, stock: Stock) -> None:
        """Call it with the first request in place, before any library is imported."""
        request = stock.request
        for part in request.parts:  # before the program's folder can stand in for a module that they need
            __import__(part)
        self._stock, self._variables, self._visit = stock, request.env, request.visit
        self._startup = Startup(request.env, stock.recorder.origins, is_kept=bool(request.visit))
        self._pinned: list[str] = []
        self._set_by_pinned: set[str] = set()  # variables

    def run(self) -> None:
        stock, request = self._stock, self._stock.request
        if why := self._startup.why_cold({*stock.of_a_rank, *request.rank.variables}):
            raise GiveUp(Preloaded(COLD, why=why))
        is_new_visit, self._visit = self._visit != request.visit, request.visit
        changed = differing(request.env, self._variables)
        if not is_new_visit:  # the caller's own import of a library sets what the template's has set
            changed -= self._set_by_pinned - differing(request.env, settings.python_variables())
        if (is_new_visit or changed) and (
            changed & self._set_by_pinned or self._startup.is_stale(request.env, request.cwd)
        ):
            stock.give_up()
        if not stock.collected:
            self._enter()
            self._check_pinned()
        for step in stock.shelf.steps if is_new_visit else ():
            if any(identity(file) != known for file, known in step.code.items()) or step.moved(step.found):
                stock.give_up(step)
        for module in request.plan.modules:
            if module not in self._pinned:
                self._pin(module)

    def _enter(self) -> None:
        """Takes on the request's variables, folder and path."""
        request, here = self._stock.request, settings.current()
        old, self._variables = self._variables, request.env
        settings.carry_over(
            here._replace(variables=old, native_variables=old),
            here._replace(variables=request.env, native_variables=request.env, folder=request.cwd),
        )
        importer.enter(request.program)
        self._stock.base = settings.current()

    def _check_pinned(self) -> None:
        stock = self._stock
        if not set(self._pinned) <= set(stock.request.plan.modules):
            stock.give_up()
        rank = stock.rank_settings()
        for step in stock.shelf.out:
            changes = settings.changes(step.settings, rank)
            changes = changes._replace(variables=sorted(set(changes.variables) - self._set_by_pinned))
            if step.objection(changes, stock.request.rank.variables):
                stock.give_up()

    def _pin(self, module: str) -> None:
        """Imports one of the plan's modules for good, with its effects."""
        stock = self._stock
        if stock.shelf.hidden or stock.is_branch:
            stock.give_up()
        settings.adopt(stock.rank_settings())
        step, graph = stock.record([module], (), PINNED)
        if unfit := graph.verdict():
            raise GiveUp(Preloaded(ANEW, left_out=NotPreloaded(module, unfit.why)))
        stock.shelf.leave_out()
        settings.adopt(stock.base._replace(log_handlers=step.change[1].log_handlers))
        settings.carry_over(*step.change)
        with DeviceCounter():
            for effect in step.effects:
                effect()
        stock.base = settings.current()
        self._set_by_pinned.update(settings.changes(*step.change).variables)
        self._pinned.append(module)
