"""Finds the program that `python -m rankrun.compat` names, and runs it in this process as Python would."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._plan.check import check_program
from rankrun._rank.program import run_main
from rankrun.compat._switch.shims.launchers import replace_launchers

_USAGE = """\
usage: python -m rankrun.compat COMMAND|script.py|-m module [args...]

Runs a Python program that starts ranks with torch or fairseq, and has rankrun start them. For example:
  python -m rankrun.compat accelerate launch --num_processes 4 train.py
  python -m rankrun.compat tune run --nproc_per_node 4 RECIPE --config CONFIG
  python -m rankrun.compat fairseq-train DATA --distributed-world-size 4 ..."""


def main(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    try:
        program = _program(*words)
    except UsageError as error:
        print(f"rankrun: {error}", file=sys.stderr)
        return 2
    # `python -m` has put the working folder first, whose files could hide a script's packages.
    if program.kind == "script" and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(program.target))
    replace_launchers()
    run_main(program)
    return 0


def _program(first: str, *args: str) -> Program:
    if first == "-m" and args:
        program = Program("module", args[0], list(args[1:]))
    elif first.startswith("-"):
        raise UsageError(f"the program comes first, and not {first}. See python -m rankrun.compat --help.")
    elif os.sep in first or first.endswith(".py"):
        program = Program("script", first, list(args))
    else:
        return Program("script", _installed(first), list(args))
    check_program(program, Options(), os.getcwd())
    return program


def _installed(name: str) -> str:
    """Looks among this Python's commands first, since PATH may lead to another's, or to pyenv's wrapper."""
    file = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if not file:
        raise UsageError(f"there is no command {name!r}. Install it, or name a script as ./{name}.")
    try:
        check_program(Program("script", file, []), Options(), os.getcwd())
    except UsageError:
        raise UsageError(
            f"{file} is no Python program. Name the script or module that it starts, "
            "or install rankrun into its Python."
        ) from None
    return file
