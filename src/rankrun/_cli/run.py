"""Runs the job that a command line describes.

The local agent is started first. What is imported inside functions here loads while it boots.
"""

import os

from rankrun._cli.parser import Command
from rankrun._cli.signals import Signals
from rankrun._cli.torchrun.logs import TorchrunLogs
from rankrun._cli.torchrun.workers import Workers
from rankrun._driver.api import JobSpec, Outcome, RankPool
from rankrun._model.plan import Plan
from rankrun._model.program import PreloadPlan
from rankrun._plan.layout import make_plan


def run(command: Command, error_files: dict[int, str] | None = None) -> Outcome:
    """Runs the job to its end, and fills `error_files` with the file for each rank's @record."""
    options = command.options
    plan = make_plan(options, os.environ)
    workers = Workers(command, plan, os.environ)
    logs = TorchrunLogs(command.values, os.environ, here=workers.here)
    signals = Signals(command.values.get("signals_to_handle", ()), submitted=options.submitted)
    with signals, RankPool() as pool:
        pool.prestart(options, plan)
        outcome = pool.run(_spec(command, plan, workers, logs), follow=signals.give_to)
    if error_files is not None:
        error_files |= logs.error_files
    if outcome.report.causes and (own_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        from rankrun._cli.torchrun.errors import pass_on

        pass_on(outcome.report, logs.error_files, own_file)
    return outcome


def dry_run(command: Command) -> str:
    """Describes what would run, and where."""
    from rankrun._cli.explain import plan_text

    plan = make_plan(command.options, os.environ)
    preload, why = _preload(command, Workers(command, plan, os.environ))
    return plan_text(plan, preload, why, as_json=bool(command.values.get("json")))


def _spec(command: Command, plan: Plan, workers: Workers, logs: TorchrunLogs) -> JobSpec:
    from rankrun._observers.standard import standard_observers

    return JobSpec(
        workers.program,
        command.options,
        plan,
        _preload(command, workers)[0],
        standard_observers(),
        output=logs,
        adapt=workers.adapt,
        stdin=True,
        prints_failure=True,
    )


def _preload(command: Command, workers: Workers) -> tuple[PreloadPlan, str]:
    from rankrun._plan import warmth

    warmth.check_program(command.program, command.options, os.getcwd())
    if workers.why_cold and not command.options.preload:
        return PreloadPlan([]), workers.why_cold
    return warmth.for_program(command.program, command.options, os.getcwd())
