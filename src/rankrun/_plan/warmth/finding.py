"""Finds the module that a rank would import, without importing it or its packages."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder

from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._model.stacks import is_library
from rankrun._plan.warmth import libraries


class Finder:
    def __init__(self, path: Sequence[str], options: Options, cwd: str) -> None:
        self._path = [os.path.join(cwd, entry) for entry in path if isinstance(entry, str)]
        self.cwd = cwd
        self.framework = options.framework
        self._beside = self._path[0] if self._path else cwd
        self._found: dict[str, ModuleSpec | None] = {}
        # Another interpreter has other packages, and perhaps another grammar.
        self.same_python = options.envfile is None and options.python in (None, sys.executable)

    def find(self, name: str) -> ModuleSpec | None:
        if name not in self._found:
            try:
                self._found[name] = self._search(name)
            except (ImportError, OSError, ValueError):
                self._found[name] = None
        return self._found[name]

    def is_beside_program(self, package: str) -> bool:
        """Whether the program's own folder has it, and so hides any library of that name."""
        stem = os.path.join(self._beside, package)
        found = os.path.isfile(f"{stem}.py") or os.path.isfile(f"{stem}/__init__.py")
        return found and package not in sys.builtin_module_names and not is_library(stem)

    def add_folder(self, folder: str, *, first: bool) -> bool:
        """Unless it holds something that a library might import, or have imported in its place."""
        folder = os.path.join(self.cwd, folder)
        try:
            entries = os.listdir(folder)
        except (OSError, ValueError):
            return False
        for name in {entry.partition(".")[0] for entry in entries} - {"", "test", "tests"}:
            if (own := _in_folders(name, [folder])) and own.origin:
                other = self.find(name)
                if libraries.is_known(name) or (other and is_library(other.origin or "")):
                    return False
        if not self.same_python or any(entry.endswith(".dist-info") for entry in entries):
            return False
        self._path.insert(0 if first else len(self._path), folder)
        self._found.clear()
        return True

    def _search(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:
            package = self.find(parent)
            folders = package and package.submodule_search_locations
            # Under its full name, a namespace package would look for its parent in sys.modules.
            return _in_folders(last, list(folders)) if folders else None
        spec = (
            BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name) or _in_folders(name, self._path)
        )
        if spec and spec.loader:
            return spec
        # Other hooks are this process's own, such as pytest's, and a rank does not have them.
        hooks = [hook for hook in sys.meta_path if "editable" in getattr(hook, "__module__", "")]
        return next(filter(None, (hook.find_spec(name, None) for hook in hooks)), spec)


def for_program(program: Program, options: Options, cwd: str) -> Finder:
    if program.path is not None:
        return Finder(program.path, options, cwd)
    first = cwd
    if program.kind == "script":
        script = os.path.realpath(os.path.join(cwd, program.target))
        first = script if os.path.isdir(script) else os.path.dirname(script)
    added = (options.env or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return Finder([first, *filter(None, added.split(os.pathsep)), *sys.path], options, cwd)


def _in_folders(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec and spec.submodule_search_locations is not None:
        # A namespace package's own list would follow this process's sys.path.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec
