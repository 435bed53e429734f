"""Runs one of fairseq's commands, or a script, with fairseq's start-up functions replaced."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points

from rankrun._model.program import Program
from rankrun._rank.loading import when_loaded
from rankrun._rank.program import run_main

_USAGE = "usage: python -m rankrun.compat.fairseq (fairseq-train | SCRIPT | -m MODULE) [ARGS...]"


def run(words: Sequence[str], functions: Mapping[str, object]) -> None:
    if words and words[0] in ("-h", "--help"):
        return print(f"{_USAGE}\n\nRuns a program of fairseq's, with its ranks started by rankrun.")
    if not words or words == ["-m"]:
        _refuse("name the program to run.")
    # Not imported here, since fairseq's programs set up logging before they import it.
    when_loaded("fairseq.distributed.utils", lambda module: vars(module).update(functions))
    name, *args = words
    if name == "-m":
        return run_main(Program("module", args[0], args[1:]))
    if os.path.isfile(name):
        _replace_working_folder(os.path.dirname(os.path.realpath(name)))
        return run_main(Program("script", name, args))
    _replace_working_folder()
    for command in entry_points(group="console_scripts", name=name):
        sys.argv[:] = words
        sys.exit(command.load()())
    _refuse(f"{name} is neither a file nor a command of a package that {sys.executable} has installed.")


def _replace_working_folder(*folders: str) -> None:
    """Gives the program the path that it would have had. `python -m` has put the working folder first."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = folders


def _refuse(why: str) -> None:
    print(f"rankrun: {why}\n{_USAGE}", file=sys.stderr)
    sys.exit(2)
