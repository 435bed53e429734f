"""Runs a function as Launcher does, with the logs, variables and signals of torchrun's settings."""

import os
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

from rankrun._cli.job import spec_of
from rankrun._cli.parser import Command
from rankrun._cli.signals import Signals
from rankrun._driver.api import Job, JobSpec, Outcome, RankPool
from rankrun._launcher.calls import Dispatcher
from rankrun.compat._torchrun import sharing

_MACRO = "${local_rank}"


def call(
    command: Command, function: Callable[..., Any], args: Sequence[Any], error_files: dict[int, str]
) -> tuple[Outcome, dict[int, Any]]:
    """Gives the outcome and, if the job has succeeded, the values by rank. It fills `error_files`."""
    if any(isinstance(arg, str) and _MACRO in arg for arg in args):
        function, args = _with_local_rank, (function, *args)
    options, signals = command.options, Signals(command.values.get("signals_to_handle", ()))
    with signals, ExitStack() as stack, _CommandPool(command, signals, error_files) as pool:
        if sharing.holds_shared((function, args)):
            address = stack.enter_context(sharing.offered(function, args, options))
            function, args = sharing.fetch_and_call, [address]
            if "torch" in sys.modules:  # no look ahead gets as far as this call's imports
                options = options._replace(preload=("torch",))
        outcome, values = Dispatcher(pool, options).run_function(None, function, args, {})
    return outcome, {rank.rank: value for rank, value in zip(outcome.report.ranks, values, strict=False)}


def _with_local_rank(function: Callable[..., Any], *args: Any) -> Any:
    index = os.environ["LOCAL_RANK"]
    return function(*(arg.replace(_MACRO, index) if isinstance(arg, str) else arg for arg in args))


class _CommandPool(RankPool):
    """Adds to a function's job what the command would give a script's."""

    def __init__(self, command: Command, signals: Signals, error_files: dict[int, str]) -> None:
        super().__init__()
        self._command, self._signals, self._error_files = command, signals, error_files

    def run(
        self, spec: JobSpec, key: Hashable = None, *, follow: Callable[[Job], object] | None = None
    ) -> Outcome:
        def attend(job: Job) -> None:
            self._signals.give_to(job)
            if follow:
                follow(job)

        usual, logs = spec_of(self._command._replace(program=spec.program), spec.plan)
        spec = spec._replace(
            output=usual.output,
            adapt=usual.adapt,
            preload=None if usual.why_cold else spec.preload,
            why_cold=usual.why_cold,
            prints_failure=True,
            must_return=False,  # torch takes sys.exit(0) for a value of None
        )
        outcome = super().run(spec, key, follow=attend)
        self._error_files |= logs.error_files
        return outcome
