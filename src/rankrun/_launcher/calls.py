"""Runs one function or script on a pool of ranks: the work of Launcher, which some adapters share.

The local agent is started first, and boots while this process imports the rest and reads the program.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rankrun._base.errors import working_folder
from rankrun._driver.api import JobSpec, Outcome, RankPool
from rankrun._model.options import Options
from rankrun._model.plan import Plan
from rankrun._model.program import Program
from rankrun._model.report import JobFailed, Report
from rankrun._plan import preloading
from rankrun._plan.check import check_program
from rankrun._plan.layout import make_plan
from rankrun._transport.table import is_all_local

if TYPE_CHECKING:
    from rankrun._driver.api import Job


class Dispatcher(NamedTuple):
    """Runs calls on this pool, with these options."""

    pool: RankPool
    options: Options
    keep_template: bool = False
    key: Hashable = None

    def run_function(
        self, backend: str | None, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Outcome, list[Any]]:
        """Gives the outcome and, if the job has succeeded, the ranks' values."""
        plan = self._prestart()
        from rankrun._launcher import packing
        from rankrun._observers.standard import standard_observers
        from rankrun._wire.calls import CallFunction

        payload, preload = packing.pack(fn, args, kwargs, self.options, backend)
        spec = JobSpec(
            Program.entry("rankrun._rank.function:call"),
            self.options,
            plan,
            preload,
            standard_observers(),
            first_message=(CallFunction(backend), payload),
            must_return=True,
            keep_template=self.keep_template,
        )
        by_attempt: dict[int, dict[int, bytes]] = {}

        def collect(job: "Job") -> None:
            while event := job.next():
                if event.attempt not in by_attempt:
                    by_attempt.clear()  # values may be large
                by_attempt.setdefault(event.attempt, {})[event.rank] = event.payload

        outcome = self.pool.run(spec, self.key, follow=collect)
        if outcome.report.status != "ok":
            return outcome, []
        # Joined nodes may be renumbered at a restart, so an earlier attempt's rank may now be another node's.
        results = by_attempt.get(len(outcome.report.attempts), {})
        return outcome, [packing.take_result(results, rank.rank) for rank in outcome.report.ranks]

    def run_script(self, program: Program) -> Outcome:
        plan = self._prestart()
        from rankrun._launcher.script import guarded_script
        from rankrun._observers.standard import standard_observers

        guarded_script()  # which notes an unguarded launch
        check_program(program, self.options, os.getcwd())
        preload = preloading.for_program(program, self.options, os.getcwd())
        spec = JobSpec(
            program,
            self.options,
            plan,
            preload,
            standard_observers(),
            keep_template=self.keep_template,
            stdin=is_all_local(plan),
        )
        return self.pool.run(spec, self.key)

    def _prestart(self) -> Plan:
        working_folder()  # raises, with a cure, if it has been deleted
        plan = plan_for(self.options)
        self.pool.prestart(self.options, plan, self.key)
        return plan


def plan_for(options: Options) -> Plan:
    """Lays the ranks out. A bare count of them stays on this machine, even inside an allocation."""
    return make_plan(options, os.environ, stay_local=options.n is not None and options.nproc_per_node is None)


def report_of(outcome: Outcome) -> Report:
    """Raises JobFailed, from the rank's own exception, unless the job has succeeded."""
    if outcome.report.status == "ok":
        return outcome.report
    from rankrun._launcher import packing

    raise JobFailed(outcome.report, outcome.text) from packing.rebuilt(outcome.exception)
