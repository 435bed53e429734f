"""Decides what may be imported once, ahead of a program, without the program being able to tell.

Code is only read here: neither the user's modules nor the libraries are imported.
"""

import os
import sys
from typing import TYPE_CHECKING

from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program

if TYPE_CHECKING:
    from rankrun._plan.warmth.functions import Contents
    from rankrun._plan.warmth.outlook import Outlook

# With these there is always a template, so every call after the first is a fork that imports nothing.
_FOR_EVERY_CALL = ["rankrun._rank.function", "cloudpickle", "encodings.idna"]
FOR_A_GROUP = ["torch", "rankrun._rank.group.meeting", "encodings.idna"]


def for_program(program: Program, options: Options, cwd: str) -> tuple[PreloadPlan, str]:
    """What to preload, and why."""
    if program.kind == "command":
        return PreloadPlan([]), "the program is a command, not Python code"
    if reason := _must_be_cold(options):
        return PreloadPlan([]), reason
    outlook = _foresee(program, options, cwd)
    why = outlook.why()
    if options.preload:
        asked = f"--preload asks for {', '.join(options.preload)}"
        why = f"{why}, and {asked}" if outlook.steps() else asked
    return _warmth([], outlook, options), why


def for_function(contents: "Contents", options: Options, *, group: bool) -> PreloadPlan:
    """For ranks that have this process's sys.path. `group` if they start torch's process group."""
    if _must_be_cold(options):
        return PreloadPlan([])
    from rankrun._plan.warmth.functions import foresee

    outlook = foresee(contents, sys.path, options, os.getcwd(), group=group)
    with_torch = group and outlook.init_is_torch and "torch" in outlook.steps()
    return _warmth(_FOR_EVERY_CALL + FOR_A_GROUP * with_torch, outlook, options)


def _must_be_cold(options: Options) -> str:
    if options.cold:
        return "--cold was given"
    return "" if sys.platform == "linux" else "forking after an import is safe only on Linux"


def _warmth(first: list[str], outlook: "Outlook", options: Options) -> PreloadPlan:
    steps = list(dict.fromkeys([*first, *outlook.steps(), *options.preload]))
    return PreloadPlan(steps, exact=bool(steps and outlook.change))


def _foresee(program: Program, options: Options, cwd: str) -> "Outlook":
    from rankrun._plan.warmth import finding
    from rankrun._plan.warmth.scopes import Source
    from rankrun._plan.warmth.walk import Walk

    kind, target = program[:2]

    def start(walk: Walk) -> None:
        if kind == "code":
            walk.modules.run_source(Source("__main__", "", "-c", own=True), target)
        elif kind == "script":
            file = os.path.join(cwd, target)
            file = os.path.join(file, "__main__.py") if os.path.isdir(file) else file
            walk.modules.run_source(Source("__main__", "", file, own=True))
        elif kind == "module" and walk.modules.is_known(target):
            walk.import_(target.rpartition(".")[0] or target)
            walk.outlook.changes(f"runs {target}", unknown=True)
        elif kind == "module":
            walk.modules.run_as_main(target)

    return Walk.through(finding.for_program(program, options, cwd), start).outlook
