"""What the ranks run, and what is loaded for them ahead."""

import os
import sys
from typing import NamedTuple

from rankrun._base.version import PYTHON

OWN_ENTRIES = "\0"  # in a sys.path, stands for those of the interpreter that runs the program


class Program(NamedTuple):
    """What each rank runs. An entry is a function of rankrun's own, as "module:name"."""

    kind: str  # script, module, code, command or entry
    target: str
    args: list[str]
    path: list[str] | None = None  # the whole of sys.path, where it is not the interpreter's own
    python: str = ""  # the only version that can run it, where it comes with a pickle
    meets_by_file: bool = False  # mostly, so a host for the job's store is forked only if it is needed

    @classmethod
    def entry(cls, target: str) -> "Program":
        """Makes the program for an entry function, with this process's sys.path."""
        return cls("entry", target, [], [os.fspath(folder) for folder in sys.path], PYTHON)

    def refusal(self, python: str) -> str:
        """Says in a clause why a node with this version of Python cannot run it, if that is so."""
        if self.python in ("", python):
            return ""
        return (
            f"it has Python {python}, and a function from Python {self.python} cannot run there. "
            "Name a matching interpreter with --python."
        )

    def source(self) -> str:
        """The code of -c as this Python reads it. From 3.14 on it may be indented."""
        if sys.version_info >= (3, 14) and self.target[:1].isspace():
            import textwrap

            return textwrap.dedent(self.target)
        return self.target

    def command_line(self, python: str) -> list[str]:
        """The words that one would type to run it."""
        start = {"command": [], "module": [python, "-u", "-m"], "code": [python, "-u", "-c"]}
        return [*start.get(self.kind, [python, "-u"]), self.target, *self.args]

    def words(self) -> list[str]:
        """The words that name it to rankrun. For an entry function they are this process's own."""
        flag = {"module": ["-m"], "code": ["-c"]}.get(self.kind, [])
        return list(map(str, sys.argv)) if self.kind == "entry" else [*flag, self.target, *self.args]

    def title(self) -> str:
        """Those words on one line."""
        return " ".join(" ".join(self.words()).split())

    def argv(self) -> list[str]:
        """What sys.argv is as the program begins."""
        return [{"script": self.target, "module": "-m"}.get(self.kind, "-c"), *self.args]


class PreloadPlan(NamedTuple):
    """What a front door knows that can help a template. The template finds the rest by looking ahead."""

    name: str  # of the program, for what one run teaches the next
    modules: list[str]  # to import before its first line, whatever it does
    # For an entry program, one of these names a function of rankrun's, as "module:name".
    rehearse: str = ""  # does in a scout what the entry will do, given this plan and a way to end the scout
    # Prepares a branch, given `data` and a function that serves forks from inside. It returns only if the
    # branch is unfit to fork, with the culprits and the problem of each.
    collect: str = ""
    data: str = ""
    guesses: list[str] = []  # noqa: RUF012  (modules that it is likely to import)
    captures: bool = False  # a test runner replaces sys.stdout and sys.stderr for each test
    script: str = ""  # the header of a call, with the caller's top level
    judges_variables: bool = False  # they change from job to job, so a template stays unless it has read one
