"""Runs the job that a command line describes.

The local agent is started first, and all that job.py imports loads while it boots.
"""

import os
from typing import TYPE_CHECKING

from rankrun._base.errors import UsageError
from rankrun._cli.parser import Command
from rankrun._cli.signals import Signals
from rankrun._driver.api import RankPool
from rankrun._plan.layout import make_plan

if TYPE_CHECKING:
    from rankrun._driver.api import Outcome


def run(command: Command, error_files: dict[int, str] | None = None, run_id: str | None = None) -> "Outcome":
    """Runs the job to its end, and fills `error_files` as TorchrunLogs does its own."""
    if not run_id and (flags := sorted(command.values.keys() & {"detach", "on"})):
        raise UsageError(f"--{flags[0]} is for the rankrun command only. Run that, or leave it out.")
    options = command.options
    plan = make_plan(options, os.environ)
    signals = Signals(command.values.get("signals_to_handle", ()), submitted=options.submitted)
    with signals, RankPool() as pool:
        pool.prestart(options, plan)
        from rankrun._cli.job import spec_of

        spec, logs = spec_of(command, plan)
        outcome = pool.run(spec._replace(run_id=run_id), follow=signals.give_to)
    if error_files is not None:
        error_files |= logs.error_files
    if outcome.report.causes and (own_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        from rankrun._cli.torchrun.errors import pass_on

        pass_on(outcome.report, logs.error_files, own_file)
    return outcome
