"""Finds the module that a rank would import, without importing it or its packages."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder

from rankrun._model.options import Options
from rankrun._model.program import Program


class Finder:
    """Looks modules up on a rank's sys.path, each name once."""

    def __init__(self, path: Sequence[str], options: Options, cwd: str) -> None:
        self._path = [os.path.join(cwd, entry) for entry in path if isinstance(entry, str)]
        self._found: dict[str, ModuleSpec | None] = {}
        # Another interpreter has other packages, and perhaps another grammar.
        elsewhere = options.envfile or options.image or options.pod_template
        self.same_python = not elsewhere and options.python in (None, sys.executable)

    def find(self, name: str) -> ModuleSpec | None:
        if name not in self._found:
            try:
                self._found[name] = self._search(name)
            except (ImportError, OSError, ValueError):
                self._found[name] = None
        return self._found[name]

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


def search_path(program: Program, options: Options, cwd: str) -> Sequence[str]:
    """Gives the sys.path that the program's ranks will start with."""
    if program.path is not None:
        return program.path
    first = cwd
    if program.kind == "script":
        script = os.path.realpath(os.path.join(cwd, program.target))
        first = script if os.path.isdir(script) else os.path.dirname(script)
    added = (options.env or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return [first, *filter(None, added.split(os.pathsep)), *sys.path]


def _in_folders(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec and spec.submodule_search_locations is not None:
        # A namespace package's own list would follow this process's sys.path.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec
