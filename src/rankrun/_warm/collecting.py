"""Has a branch collect tests, so that every rank that it forks finds them collected.

The collection is its own scout: it runs under the verifier, before any rank exists.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn

from rankrun._rank.program import load
from rankrun._warm import safety, settings
from rankrun._warm.generators import GeneratorWatch
from rankrun._warm.learning import WORTH_SHARING
from rankrun._warm.memory import AHEAD, Lesson
from rankrun._warm.settings import Changes
from rankrun._warm.shims import arrow, import_hooks, import_spies
from rankrun._warm.shims.device_count import DeviceCounter
from rankrun._warm.step import Step, searchers, searches_for
from rankrun._warm.stock import GiveUp, Stock
from rankrun._warm.verifying import Verifier
from rankrun._wire.messages import NotPreloaded
from rankrun._wire.template_messages import AGAIN, Preloaded


class Collection(Verifier):
    def __init__(self, stock: Stock, give_up: Callable[[GiveUp], NoReturn]) -> None:
        settings.adopt(stock.rank_settings())
        super().__init__(stock.recorder, stock.request.rank.variables, with_streams=False)
        self.read: dict[str, None] = {}  # the variables that it has asked for
        self.seeds: list[Callable[[], object]] = []  # restore, in a rank, what a test module has seeded
        self._stock, self._give_up = stock, give_up
        self._generators = GeneratorWatch()

    def run(self, serve: Callable[[], NoReturn]) -> NoReturn:
        """Calls `serve` from inside the plan's function, so that each rank starts within that call."""
        plan, watching, is_serving = self._stock.request.plan, ExitStack(), False

        def finish() -> NoReturn:
            nonlocal is_serving
            watching.close()
            if problem := safety.problem() or safety.job_problem(self.read):
                self._refuse(problem)
            self.seeds += self._generators.seeded().values()
            self._stock.keep_collection()
            is_serving = True
            serve()

        watching.enter_context(import_spies.variables(self.read.setdefault, searched=self._searched))
        watching.enter_context(arrow.without_thread())
        watching.enter_context(DeviceCounter())
        watching.callback(import_hooks.watch, None)
        self.start()
        try:
            self._refuse("ended early", load(plan.collect)(plan.data, finish))
        except BaseException as error:
            if is_serving:
                raise  # this is a rank, on its way to Python's exit
            self._refuse(f"raised {type(error).__name__}: {error}")

    def wrong(self, step: Step, objection: str, changes: Changes) -> None:
        try:
            self._stock.found_wrong(step, f"a test module {objection} before it")
        except GiveUp as answer:  # pytest would take it for an error of that module
            self._give_up(answer)

    def brought_out(self, step: Step) -> None:
        self._generators.look()

    def missing(self, name: str) -> object:
        return self.caller(), time.thread_time()

    def imported(self, name: str, token: Any, error: BaseException | None) -> None:
        self._generators.look()
        (where, _), started = token
        memory, seconds = self._stock.memory, time.thread_time() - started
        # Without a line of the user's it is a plugin, which pytest must import itself to rewrite it.
        if where and error is None and seconds >= WORTH_SHARING and not memory.lesson(name):
            memory.learn(Lesson(name, AHEAD, time.thread_time()))

    def _searched(self, frame: FrameType) -> None:
        files = searchers(frame)
        self.read |= dict.fromkeys(name for name in self._stock.of_a_rank if searches_for(files, name))

    def _refuse(self, problem: str, culprits: dict[str, str] | None = None) -> NoReturn:
        left_out = NotPreloaded(self._stock.request.plan.collect, problem, culprits)
        self._give_up(GiveUp(Preloaded(AGAIN, left_out=left_out)))
