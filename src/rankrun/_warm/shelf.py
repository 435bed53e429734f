"""Holds a template's imports out of sight, and brings each out when the program asks for it.

Until then its modules are not in sys.modules, and it has had none of its effects. So a library that the
program imports later than last time, or not at all, changes nothing.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from rankrun._warm import settings
from rankrun._warm.origins import namespace
from rankrun._warm.shims import registrations
from rankrun._warm.step import Step


class Shelf:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.out: dict[Step, None] = {}  # those that have been brought out, in order
        self._staying = 0  # how many of them are out for good
        self.owners: dict[str, Step] = {}  # of each module
        self._extensions: dict[str, Any] = {}  # of dropped steps

    @property
    def hidden(self) -> list[Step]:
        return [step for step in self.steps if step not in self.out]

    def add(self, step: Step) -> None:
        """Takes a step that has just been imported, and so is out."""
        self.steps.append(step)
        self.out[step] = None
        self.owners.update(dict.fromkeys(step.modules, step))

    def with_needs(self, steps: Iterable[Step]) -> list[Step]:
        """Lists the hidden ones among the steps and all that they need, in the order of their import."""
        wanted, unseen = set(), list(steps)
        while unseen:
            if (step := unseen.pop()) not in wanted and step not in self.out:
                wanted.add(step)
                unseen += step.needs
        return [step for step in self.steps if step in wanted] if wanted else []

    def bring_out(self, step: Step, *, with_effects: bool = True) -> None:
        self.out[step] = None
        for name, module in step.modules.items():
            sys.modules.setdefault(name, module)
        for edit in step.edits:
            edit.apply()
        settings.carry_over(*step.change)
        for effect in step.effects if with_effects else ():
            effect()

    def leave_out(self) -> None:
        """Makes the steps that are out now part of the template itself."""
        self._staying = len(self.out)

    def put_away(self) -> None:
        """Hides the steps again, in a template, which has held back their effects."""
        while len(self.out) > self._staying:
            step, _ = self.out.popitem()
            for edit in reversed(step.edits):
                edit.revert()
            for name in step.modules:
                sys.modules.pop(name, None)

    def drop(self, step: Step) -> None:
        """Forgets a hidden step and those that need it, so that their modules can be imported anew."""
        for other in reversed(self.hidden):
            if step in self.with_needs([other]):
                for edit in reversed(other.lasting_edits):
                    edit.revert()
                registrations.take_back(other.finalizers)
                self.steps.remove(other)
                for name, module in other.modules.items():
                    del self.owners[name]
                    if is_extension(module):
                        self._extensions[name] = module

    def restore_extension(self, name: str) -> None:
        """Puts a dropped step's extension module back, since Python cannot load one twice."""
        if module := self._extensions.pop(name, None):
            parent, _, child = name.rpartition(".")
            sys.modules[name] = module
            if parent:
                with suppress(AttributeError):
                    setattr(sys.modules.get(parent) or import_module(parent), child, module)


def is_extension(module: object) -> bool:
    return str(namespace(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
