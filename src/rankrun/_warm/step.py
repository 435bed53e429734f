"""One import that a template has done: its modules, what it depended on, and its held-back effects."""

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection
from importlib.machinery import PathFinder
from types import FrameType
from typing import Any

from rankrun._warm import binaries
from rankrun._warm.origins import identity, listing, location, top
from rankrun._warm.patches import Edit
from rankrun._warm.settings import Changes, Settings


class Step:
    def __init__(self, root: str, settings: Settings) -> None:
        self.root = root  # the module that was asked for
        self.reason = ""  # why the template imported it, as stock.py names them
        self.job, self.program = 0, ""  # for which
        self.seconds = 0.0
        self.modules: dict[str, Any] = {}  # those of the standard library stay in sys.modules
        self.needs: list[Step] = []  # whose modules it imported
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
        self.files: dict[str, object] = {}  # the identity of each that it read or looked for
        self.code: dict[str, object] = {}  # likewise for its modules, in a template that is kept
        self.unlogged = 0  # the highest level of a message that was not logged

        # What it did, beside making its modules.
        self.change = settings, settings  # from the one to the other
        self.edits: list[Edit] = []
        self.effects: list[Callable[[], object]] = []  # in order
        self.warning_effects: list[Callable[[], object]] = []  # some of those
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
            if self.reads(name) or (name not in given and self.may_read_natively(name)):
                return f"changes {name}"
        for name in changes.others:
            if name in self.others:
                return f"changes its {name}"
        for name in changes.patched:
            if top(name) in self.packages:
                return f"changes {name}"
        if changes.log_level <= self.unlogged:
            return "lowers the level of logging"
        offered = {top(entry) for folder in changes.folders for entry in listing(folder or ".")}
        return self.moved(offered & self.found.keys())

    def may_read_natively(self, variable: str) -> bool:
        return any(binaries.mentions(file, variable) for file in self.libraries)

    def reads(self, variable: str) -> bool:
        return variable in self.variables or any(searches_for(file, variable) for file in self.searchers)

    def moved(self, packages: Collection[str]) -> str:
        """Says which of these packages would now be found elsewhere."""
        for name in packages:
            # A module of the standard library stays in sys.modules, and would hide a new file of its name.
            spec = PathFinder.find_spec(name) if name in sys.stdlib_module_names else None
            place = spec.origin if spec and spec.origin else location(name)
            if place != self.found[name] and self.found[name] != "built-in":
                return f"changes what {name} stands for"
        return ""

    def outdated(self) -> str:
        """Says what has changed on the disk, or inside Python, that the import would have met."""
        if file := next((file for file, known in self.files.items() if is_changed(file, known)), None):
            return f"changes {file}"
        if name := next(iter(self.modules.keys() & self.found.keys() & sys.modules.keys()), None):
            return f"puts its own {name} in sys.modules"
        if edit := next((edit for edit in self.edits if edit.collides()), None):
            return f"changes {edit.name}"
        if any(entry[0] == "error" for entry in warnings.filters):
            try:
                with warnings.catch_warnings(record=True):
                    for effect in self.warning_effects:
                        effect()
            except Warning:
                return "makes an error of a warning"
        return self.moved([name for name, place in self.found.items() if not place])


def is_changed(file: str, known: object) -> bool:
    """A folder's entries come and go, so only its being there counts."""
    return identity(file) != known and not (known and os.path.isdir(file))


def searcher(frame: FrameType) -> str:
    """Returns the file of the code that goes through all variables, by way of the standard library."""
    while frame.f_back and top(str(frame.f_globals.get("__name__"))) in sys.stdlib_module_names:
        frame = frame.f_back
    return frame.f_code.co_filename


def searches_for(file: str, variable: str) -> bool:
    """Whether code that goes through all variables may be after this one: it spells out the name's start."""
    start = variable.partition("_")[0]
    if start.lower() in file.split(os.sep):
        return True
    return start in _quoted_starts(file)


@functools.cache
def _quoted_starts(file: str) -> set[str]:
    try:
        with open(file, errors="replace") as stream:
            return set(re.findall(r"[\"']([A-Za-z0-9]+)(?=[_\"'])", stream.read()))
    except OSError:
        return set()
