"""What the ranks run, and what is loaded for them ahead."""

import os
import sys
from typing import Any, NamedTuple


class Program(NamedTuple):
    """What each rank runs. An entry is a function of rankrun's own, as "module:name"."""

    kind: str  # script, module, code, command or entry
    target: str
    args: list[str]
    path: list[str] | None = None  # the whole of sys.path, where it is not the interpreter's own

    @classmethod
    def entry(cls, target: str) -> "Program":
        """Makes the program for an entry function, with this process's sys.path."""
        return cls("entry", target, [], [os.fspath(folder) for folder in sys.path])

    def command_line(self, python: str) -> list[str]:
        """The words that one would type to run it."""
        start = {"command": [], "module": [python, "-u", "-m"], "code": [python, "-u", "-c"]}
        return [*start.get(self.kind, [python, "-u"]), self.target, *self.args]


class PreloadPlan(NamedTuple):
    """What a template does before it forks. With no steps, ranks start cold."""

    # "module", "module:name" for a from-import, or last "module:name()" for a function that is
    # given `data` and the template's serve function, and calls the latter. It returns only if the
    # template is unfit to fork, with the culprits and the problem of each.
    steps: list[str]
    exact: bool = False  # the program changes its environment, so nothing more may be loaded
    data: Any = None


def package_of(step: str) -> str:
    """The top-level package that one of a PreloadPlan's steps imports."""
    return step.replace(":", ".").partition(".")[0]
