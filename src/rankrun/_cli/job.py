"""Turns a command line into a JobSpec, or for --dry-run into words about it."""

import os
import sys

from rankrun._cli.parser import Command
from rankrun._cli.torchrun.logs import TorchrunLogs
from rankrun._cli.torchrun.workers import Workers
from rankrun._driver.api import JobSpec
from rankrun._model.plan import Plan
from rankrun._model.program import PreloadPlan
from rankrun._observers import standard
from rankrun._plan import preloading
from rankrun._plan.check import check_program
from rankrun._plan.cold import why_cold
from rankrun._plan.layout import make_plan


def spec_of(command: Command, plan: Plan) -> tuple[JobSpec, TorchrunLogs]:
    workers = Workers(command, plan, os.environ)
    logs = TorchrunLogs(command.values, os.environ, here=workers.here)
    spec = JobSpec(
        workers.program,
        command.options,
        plan,
        _preload(command, workers)[0],
        standard.standard_observers(),
        output=logs,
        adapt=workers.adapt,
        command=["rankrun", *command.words] if command.words else (),
        stdin=True,
        prints_failure=True,
        why_cold="" if command.options.preload else workers.why_cold,
    )
    return spec, logs


def dry_run(command: Command) -> str:
    """Describes what would run, and where. A manifest stands alone, so that it can be piped."""
    import json

    from rankrun._cli.explain import plan_text
    from rankrun._transport.choose import manifest_for

    plan = make_plan(command.options, os.environ)
    _, why = _preload(command, Workers(command, plan, os.environ))
    manifest = manifest_for(plan.via, len(plan.nodes) + len(plan.spares), command.options)
    as_json = bool(command.values.get("json"))
    text = plan_text(plan, why, command.origins, as_json=as_json)
    if manifest and as_json:
        return json.dumps(json.loads(text) | {"manifest": manifest})
    if manifest:
        print(text, file=sys.stderr)
        return json.dumps(manifest, indent=2)
    return text


def _preload(command: Command, workers: Workers) -> tuple[PreloadPlan | None, str]:
    """Gives the plan, or else the reason for a cold start."""
    check_program(command.program, command.options, os.getcwd())
    if workers.why_cold and not command.options.preload:
        return None, workers.why_cold
    plan = preloading.for_program(command.program, command.options, os.getcwd())
    return plan, why_cold(command.program, command.options)
