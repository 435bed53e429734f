"""Writes the PreloadPlan for a script or a function. What it imports is found on each node, by _warm."""

import os
import sys
from binascii import b2a_base64
from collections.abc import Iterable

from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.cold import why_cold

FOR_A_GROUP = ["torch", "rankrun._rank.group.meeting", "encodings.idna"]
REHEARSAL = "rankrun._warm.rehearsal:rehearse"

_FOR_EVERY_CALL = ["rankrun._rank.function", "cloudpickle", "encodings.idna"]
_LARGEST_REHEARSED = 64 << 10  # bytes of a call's pickle, which then travels twice


def for_program(program: Program, options: Options, cwd: str) -> PreloadPlan | None:
    """Gives None for a cold start."""
    if why_cold(program, options):
        return None
    name = os.path.join(cwd, program.target) if program.kind == "script" else f"{cwd} {program.target}"
    return PreloadPlan(name, list(options.preload))


def for_function(
    header: bytes, call: bytes, modules: Iterable[str], options: Options, *own: str, group: bool
) -> PreloadPlan | None:
    """Takes a call's two parts and the modules that it names. `group` if ranks start torch's group first.

    `own` are more of rankrun's modules that the ranks will import, which no scout reports.
    """
    if why_cold(Program("entry", "", []), options):
        return None
    first = dict.fromkeys([*_FOR_EVERY_CALL, *own, *FOR_A_GROUP * group, *options.preload])
    data = b2a_base64(call).decode() if len(call) <= _LARGEST_REHEARSED else ""
    name, script = f"{os.getcwd()} {sys.argv[:1]}", b2a_base64(header).decode()
    return PreloadPlan(name, list(first), REHEARSAL, data=data, guesses=list(modules), script=script)


def for_own_entry(plan: PreloadPlan | None, module: str) -> PreloadPlan | None:
    """Adapts a function's plan to another entry, whose call only that module can make."""
    return plan and plan._replace(modules=list(dict.fromkeys([module, *plan.modules])), data="")
