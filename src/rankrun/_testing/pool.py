"""Starts teams, and keeps their sessions, and so the imports, from one test to the next."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from rankrun._driver.api import JobSpec, RankCommand, RankPool
from rankrun._environ.gpus import showing, visible_gpus
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._model.ranks import RankSpec
from rankrun._observers.standard import standard_observers
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun._testing.gpus import GpuClaim
from rankrun._testing.settings import Settings
from rankrun._testing.worker_job import START_TIME, CapturedOutput, WorkerJob
from rankrun._transport.table import is_all_local

_GRACE = 2.0  # for the teardown of a rank that is stopped
_DEFAULTS = {"OMP_NUM_THREADS": "1"}  # for a lone rank too, which would otherwise need a template of its own


class TooFewGpus(Exception):
    """Its text is the reason to skip the test."""


class WorkerSpec(NamedTuple):
    """What a team runs, and where."""

    program: Program
    warmth: PreloadPlan
    options: Options
    env: Mapping[str, str]
    cwd: str
    capture: bool
    terminal: str | None = None  # for the debugger, if standard input is no longer that


class WorkerPool:
    def __init__(self) -> None:
        self._ranks = RankPool()

    def start(self, settings: Settings, recipe: WorkerSpec, make_room: Callable[[], object]) -> WorkerJob:
        """Raises TooFewGpus or UsageError. `make_room` must stop this process's teams that hold GPUs."""
        options = recipe.options._replace(n=settings.n, framework=settings.framework, timeout=START_TIME)
        defaults = {name: value for name, value in _DEFAULTS.items() if name not in recipe.env}
        options = checked(
            options._replace(
                grace=options.grace or _GRACE, leftovers="kill", env={**defaults, **(options.env or {})}
            )
        )
        plan = make_plan(options, recipe.env, stay_local=True)
        printed = CapturedOutput(recipe.capture)
        with ExitStack() as held:
            env = {**recipe.env, **(options.env or {})}
            devices = _devices(settings, env, is_all_local(plan), make_room, held)

            def adapt(rank: RankSpec, usual: RankCommand) -> RankCommand:
                return (
                    usual
                    if devices is None
                    else usual._replace(variables=usual.variables | showing(devices, env))
                )

            spec = JobSpec(
                recipe.program,
                options,
                plan,
                recipe.warmth,
                standard_observers(recipe.terminal),
                output=printed,
                adapt=adapt,
                must_return=True,
                keep_template=True,
                keep_logs=False,
                environ=recipe.env,
                cwd=recipe.cwd,
            )
            # Each kind of preload plan needs a template of its own.
            job = self._ranks.start(spec, key=recipe.warmth.data is None)
            return WorkerJob(job, settings, printed, held.pop_all().close)

    def close(self) -> None:
        self._ranks.close()


def _devices(
    settings: Settings, env: Mapping[str, str], local: bool, make_room: Callable[[], object], held: ExitStack
) -> list[str] | None:
    """The GPUs that the ranks are to see, or None for all that their node has."""
    if settings.gpus == 0:
        return []
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    if not local:
        if run and settings.gpus:  # the ranks count their nodes' GPUs, so such tests take turns
            held.callback(GpuClaim(["hosts"], 1, run, make_room).release)
        return None
    devices, count = visible_gpus(env), settings.gpus
    if count is None:
        if not run or not devices or settings.backend not in ("auto", "nccl"):
            return None
        count = min(settings.n, len(devices))
    if count > len(devices):
        raise TooFewGpus(f"needs {count} GPU{'s' * (count > 1)}, and this machine has {len(devices)}")
    if not run:
        return devices[:count]
    claim = GpuClaim(devices, count, run, make_room)
    held.callback(claim.release)
    return claim.devices
