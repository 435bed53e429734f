"""Runs the job that a command line describes."""

import os
from typing import TYPE_CHECKING

from rankrun._cli.parser import Command
from rankrun._cli.signals import Signals
from rankrun._driver.session import Session
from rankrun._plan.layout import make_plan

if TYPE_CHECKING:
    from rankrun._driver.work import Outcome
    from rankrun._wire.messages import Warmth


def run(command: Command) -> "Outcome":
    options = command.options
    plan = make_plan(options, os.environ)
    with Signals() as signals, Session() as session:
        session.hurry(options, plan)
        from rankrun._driver.work import Work

        work = Work(command.program, _warmth(command)[0], stdin=True, prints_failure=True)
        job = session.start(work, options, plan)
        signals.give_to(job)
        return job.wait()


def dry_run(command: Command) -> str:
    from rankrun._cli.explain import plan_text

    plan = make_plan(command.options, os.environ)
    return plan_text(plan, *_warmth(command), as_json=bool(command.values.get("json")))


def _warmth(command: Command) -> "tuple[Warmth, str]":
    from rankrun._plan import warmth

    warmth.check_program(command.program, command.options, os.getcwd())
    return warmth.for_program(command.program, command.options, os.getcwd())
