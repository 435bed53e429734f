"""Adds to the Finder what the reading of source needs."""

import os
import sys
from collections.abc import Sequence

from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._model.stacks import is_library
from rankrun._plan import finding
from rankrun._plan.finding import _in_folders
from rankrun._plan.warmth import libraries


class SourceFinder(finding.Finder):
    def __init__(self, path: Sequence[str], options: Options, cwd: str) -> None:
        super().__init__(path, options, cwd)
        self.cwd = cwd
        self.framework = options.framework
        self._beside = self._path[0] if self._path else cwd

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


def for_program(program: Program, options: Options, cwd: str) -> SourceFinder:
    return SourceFinder(finding.search_path(program, options, cwd), options, cwd)
