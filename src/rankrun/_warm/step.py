"""One import that a template has done: its modules, what it depended on, and its held-back effects."""

import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import PathFinder
from types import FrameType
from typing import Any

from rankrun._environ.job_variables import RANK_VARIABLES
from rankrun._warm import binaries
from rankrun._warm.origins import identity, listing, location, top
from rankrun._warm.patches import Edit
from rankrun._warm.settings import Changes, Settings


class Step:
    def __init__(self, root: str, settings: Settings) -> None:
        self.root = root  # the module that was asked for
        self.reason = ""  # why the template imported it, as stock.py names them
        self.job = 0  # for which
        self.lazily = self.is_trusted = False  # as in a Lesson
        self.may_lend = False  # a scout of that job has asked for another of its modules before the root
        self.seconds = 0.0
        self.modules: dict[str, Any] = {}  # those of the standard library stay in sys.modules
        self.needs: list[Step] = []  # whose modules it imported
        self.needs_whole: list[Step] = []  # those of them whose root it imported
        self.libraries: list[str] = []  # the native code that it loaded

        # What it depended on.
        self.settings = settings
        self.variables: set[str] = set()  # that Python code read
        self.searchers: set[str] = set()  # the files of code that went through all variables
        self.others = {
            "working folder",
            "locale",
            "time zone",
        }  # as in Changes; any relative path depends on the folder
        self.packages: set[str] = set()  # that it used
        self.found: dict[str, str] = {}  # the location of each top-level name that it looked for
        self.files: dict[str, object] = {}  # the state of each that it read or looked for
        self.code: dict[str, object] = {}  # likewise for its modules, in a template that is kept
        self.unlogged = 0  # the highest level of a message that the root logger's level kept back
        self.conditions: list[Callable[[], str]] = []  # each gives an objection, or ""

        # What it did, beside making its modules.
        self.change = settings, settings  # from the one to the other
        self.edits: list[Edit] = []
        self.effects: list[Callable[[], object]] = []  # in order
        self.lasting_edits: list[Edit] = []  # in force all along, and taken back only if the step is dropped
        self.finalizers: list[Any] = []
        # An extension module can be loaded only once. The one that a library loads for a lazy part of its
        # own is as good as a new one, unless it has read a variable.
        self.can_be_redone = True

    def objection(self, changes: Changes, given: Collection[str]) -> str:
        """Says which of these changes the import would have noticed, as a predicate of the program.

        `given` are the variables that rankrun sets for a rank. torch's library names them, for later use.
        """
        for name in changes.variables:
            is_a_ranks = name in given or name in RANK_VARIABLES
            if self.reads(name) or (not is_a_ranks and self.may_read_natively(name)):
                return f"changes {name}"
        for name in changes.others:
            if name in self.others:
                return f"changes its {name}"
        for name in changes.patched:
            if top(name) in self.packages:
                return f"changes {name}"
        if changes.log_level <= self.unlogged:
            return "lowers the level of logging"
        return self.moved(self.found.keys() & changes.offered)

    def may_read_natively(self, variable: str) -> bool:
        return any(binaries.mentions(file, variable) for file in self.libraries)

    def reads(self, variable: str) -> bool:
        return variable in self.variables or searches_for(self.searchers, variable)

    def moved(self, packages: Collection[str]) -> str:
        """Says which of these packages would now be found elsewhere."""
        for name in packages:
            # A module of the standard library stays in sys.modules, and would hide a new file of its name.
            spec = PathFinder.find_spec(name) if name in sys.stdlib_module_names else None
            place = spec.origin if spec and spec.origin else location(name)
            if place != self.found[name] and self.found[name] != "built-in":
                return f"changes what {name} stands for"
        return ""

    def conflict(self) -> str:
        """Says what the import would have met inside Python, beyond the changes, as a predicate."""
        if name := next(iter(self.modules.keys() & self.found.keys() & sys.modules.keys()), None):
            return f"puts its own {name} in sys.modules"
        if edit := next((edit for edit in self.edits if edit.collides()), None):
            return f"changes {edit.name}"
        absent = [name for name, place in self.found.items() if not place and name in sys.modules]
        return next(filter(None, (condition() for condition in self.conditions)), "") or self.moved(absent)

    def outdated(self) -> str:
        """Says what has changed on the disk that the import looked at."""
        if file := next((file for file, known in self.files.items() if state_of(file) != known), None):
            return f"changes {file}"
        return self.moved([name for name, place in self.found.items() if not place])


def state_of(path: str) -> object:
    """Returns what an import may have learned of a path. A final slash means that it listed the folder."""
    if path.endswith(os.sep):
        return sorted(listing(path))
    return os.path.isdir(path) or identity(path)


def searchers(frame: FrameType | None) -> list[str]:
    """Lists the files of the code that goes through all variables, out to the first that is not Python's."""
    files = []
    while frame:
        files.append(frame.f_code.co_filename)
        is_pythons = top(str(frame.f_globals.get("__name__"))) in sys.stdlib_module_names
        frame = frame.f_back if is_pythons else None
    return [file for file in files if os.path.basename(file) not in ("os.py", "_collections_abc.py")]


def searches_for(files: Iterable[str], variable: str) -> bool:
    """Whether code that goes through all variables may be after this one: it quotes its start or its end."""
    start, end = variable.partition("_")[0], f"_{variable.rpartition('_')[2].lower()}"
    return any(start.lower() in file.split(os.sep)[-2:] or {start, end} & _quoted(file) for file in files)


@functools.cache
def _quoted(file: str) -> set[str]:
    try:
        with open(file, errors="replace") as stream:
            found = re.findall(r"[\"']([A-Za-z0-9]+(?=[_\"'])|_[A-Za-z0-9]+(?=[\"']))", stream.read())
    except OSError:
        return set()
    return {word.lower() if word.startswith("_") else word for word in found}
