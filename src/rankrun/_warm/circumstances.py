"""Follows what a program changes between its imports, beyond the settings: modules, generators and streams.

It can have patched only what it has got hold of. So each module and object that it imports is copied then,
and compared at its next import of a library.
"""

import sys
from collections.abc import Collection, Sequence
from types import FunctionType
from typing import Any

from rankrun._warm import settings
from rankrun._warm.generators import GeneratorWatch
from rankrun._warm.origins import OWN, Origins, is_module, lineage, module_of, namespace, top, whole
from rankrun._warm.patches import Edit, Snapshot, is_addition
from rankrun._warm.settings import Changes, Settings

# What torch keeps natively, and that decides what tensors a library makes as it is imported.
_TORCH_MODES = ("get_default_dtype", "is_grad_enabled")


class Circumstances:
    def __init__(self, origins: Origins, native_packages: Collection[str], *, with_streams: bool) -> None:
        """Starts from the state of the moment. Without `with_streams`, a test runner is capturing them."""
        self.others: set[str] = set()  # changes that only the caller can see
        self.deeply = True  # or it copies only the variables of the modules that the program names
        self._origins, self._native_packages = origins, native_packages
        self._held, self._snapshot = {id(None)}, Snapshot()
        self._patched: dict[str, bool] = {}  # whether the new value is the program's own code
        self._generators = GeneratorWatch()
        self._streams = {name: getattr(sys, name) for name in ("stdout", "stderr") if with_streams}
        self._finders = list(sys.meta_path)
        self._torch_modes = _torch_modes()
        self.hold("builtins", ())

    def hold(self, name: str, names: Sequence[str]) -> None:
        """Notes that the program has imported this module, and these names from it."""
        for each in lineage(name):
            if id(module := sys.modules.get(each)) not in self._held and self._origins.of(each) != OWN:
                self._hold_module(each, module)
        variables = namespace(sys.modules.get(name)) if id(sys.modules.get(name)) in self._held else {}
        for key in names:
            value = variables.get(key)
            if is_module(value):
                self._hold_module(f"{name}.{key}", value)
            elif top(name) in sys.stdlib_module_names:
                continue  # its functions keep caches, and its objects change as they are used
            elif type(value) is FunctionType:  # it may be a setter, for a variable of its own module
                self._hold_module(value.__module__, sys.modules.get(value.__module__))
            else:
                self._hold_object(f"{name}.{key}", value)

    def notice(self) -> None:
        """Takes all that has been patched since the last call for the program's doing."""
        for edit in self._snapshot.edits():
            if self._matters(edit):
                module = sys.modules.get(str(module_of(edit.new)))
                self._patched[edit.name] = bool(module) and self._origins.of_scope(namespace(module)) == OWN
        for name, old, new in zip(_TORCH_MODES, self._torch_modes, _torch_modes(), strict=False):
            if old != new:
                self._patched[f"torch.{name}()"] = False
        self.others.update(
            f"sys.{name}" for name, it in self._streams.items() if getattr(sys, name) is not it
        )

    def excuse(self, *, patches: bool = True) -> None:
        """Takes all that has changed since for the doing of a library's import."""
        if patches:
            self._snapshot.edits()
        self._generators.look()
        self._finders += (finder for finder in sys.meta_path if finder not in self._finders)
        self._streams = {name: getattr(sys, name) for name in self._streams}
        self._torch_modes = _torch_modes()

    def changes(self, since: Settings, *, lazily: bool) -> Changes:
        """Gives what is different now for an import.

        `lazily` if a library is loading a part of itself. It has changed its own variables as it worked, and
        expects that, so only the program's own code counts as a patch.
        """
        plain = settings.changes(since, settings.current())
        others = {*plain.others, *self.others, *(f"generator in {name}" for name in self._generators.used())}
        patched = [name for name, is_own in self._patched.items() if is_own or not lazily]
        return plain._replace(others=sorted(others), patched=sorted(patched))

    def intercepts(self, packages: Collection[str]) -> bool:
        """Whether a finder that the program has added would answer for any of these."""
        for finder in [finder for finder in sys.meta_path if finder not in self._finders]:
            try:
                if any(finder.find_spec(name, None) for name in packages if name not in sys.modules):
                    return True
            except Exception:
                return True
        return False

    def _hold_module(self, name: str, module: object) -> None:
        if id(module) in self._held or top(name) == "rankrun":
            return
        self._held.add(id(module))
        deeply = self.deeply and top(name) not in sys.stdlib_module_names
        self._snapshot.add_module(name, module, deeply=deeply)
        for key, value in list(namespace(module).items()) if deeply else ():
            if key.startswith("_") or type(value) is FunctionType:
                continue
            if value is sys.modules.get(f"{name}.{key}", key):
                self._snapshot.add_module(f"{name}.{key}", value, deeply=False)
            elif top(str(module_of(type(value)))) == top(name) and not callable(value):
                self._hold_object(f"{name}.{key}", value)

    def _hold_object(self, name: str, value: Any) -> None:
        if id(value) not in self._held:
            self._held.add(id(value))
            if type(value) in (dict, list, set):
                self._snapshot.add(name, value)
            elif issubclass(type(value), type):
                self._snapshot.add(name, value, is_namespace=True)
            elif type(variables := namespace(value)) is dict:
                self._snapshot.add(name, variables, is_namespace=True)

    def _matters(self, edit: Edit) -> bool:
        package, is_new = top(edit.name), is_addition(edit) and edit.name.endswith(f".{edit.key}")
        if edit.is_resolution:
            return False
        if edit.name == "builtins.__import__":
            return top(str(module_of(edit.new))) not in ("builtins", "rankrun")
        if package in sys.stdlib_module_names and package != "builtins":
            # Settings stand for sys's variables, and a step holds its warnings back.
            is_covered = (package == "sys" and not is_new) or edit.name.startswith(("warnings.", "sys.last_"))
            return not (is_covered or edit.is_private or (is_new and is_module(edit.new)))
        if is_new:
            # A lazy package keeps each name that it is asked for.
            is_lazy = is_module(edit.new) or top(str(module_of(edit.new))) == package != "builtins"
            return not (edit.is_private or is_lazy)
        return not (edit.is_private and package in self._native_packages)


def _torch_modes() -> list[object]:
    known: dict[str, Any] = namespace(whole("torch"))
    return [known[name]() for name in _TORCH_MODES if name in known]
