"""Decides, for each import, between what is known of a library and reading the module's source."""

import ast
import os
import warnings
from collections.abc import Callable

from rankrun._model.stacks import is_library
from rankrun._plan.warmth import libraries
from rankrun._plan.warmth.finding import SourceFinder
from rankrun._plan.warmth.outlook import Outlook
from rankrun._plan.warmth.scopes import Scope, Source, Value

BUDGET = 1_500_000  # bytes of source, which take about a second
_GLANCE = 150_000  # of libraries' source


class Modules:
    def __init__(
        self,
        finder: SourceFinder,
        outlook: Outlook,
        run: Callable[[ast.Module, Scope], None],
        *,
        glance: bool,
    ) -> None:
        """With `glance`, libraries past the first few modules are taken to be harmless."""
        self.skipped = False
        self._glance = glance
        self.own_files: list[str] = []
        self.own_package = ""  # of a program that is installed as libraries are
        self._finder, self._outlook, self._run = finder, outlook, run
        self._budget = BUDGET
        self._read: dict[str, tuple[ast.Module, Scope]] = {}
        self._known: dict[str, bool] = {}

    def is_known(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package not in self._known:
            self._known[package] = libraries.is_known(package) and not self._finder.is_beside_program(package)
        return self._known[package]

    def exists(self, name: str) -> bool:
        return self._finder.find(name) is not None

    def load(self, name: str) -> Value:
        """Run a module that is not known, after its packages."""
        parent, _, last = name.rpartition(".")
        package = self.load(parent) if parent else None
        if name not in self._read and (found := self._open(name, name)):
            self._read[name] = found
            if isinstance(package, Scope):
                package.names.setdefault(last, []).append(found[1])
        if name not in self._read:
            return None
        self._run(*self._read[name])
        return self._read[name][1]

    def run_as_main(self, name: str) -> None:
        self.own_package = name.partition(".")[0]
        spec = self._finder.find(name)
        if spec and spec.submodule_search_locations is not None:
            name += ".__main__"
        if parent := name.rpartition(".")[0]:
            self.load(parent)
        if found := self._open(name, "__main__"):
            self._run(*found)

    def run_source(self, source: Source, text: str | None = None) -> None:
        if tree := self._parse(source, text):
            self._run(tree, Scope(source))

    def _open(self, name: str, run_as: str) -> tuple[ast.Module, Scope] | None:
        spec = self._finder.find(name)
        if spec is None:
            # Most likely an optional one, unless the rank will look in other places.
            if not self._outlook.knows_path:
                self._outlook.changes(f"imports {name}, which was not found", unknown=True)
            return None
        file = spec.origin or ""
        own = not is_library(file) or name.partition(".")[0] == self.own_package
        is_package = spec.submodule_search_locations is not None
        source = Source(run_as, name if is_package else name.rpartition(".")[0], file, own)
        if file.endswith((".so", ".pyd")):
            self._outlook.changes(f"loads the native module {name}")
            return None
        if self._glance and not own and BUDGET - self._budget > _GLANCE:
            self.skipped = True
            return None
        tree = self._parse(source, None if file else "")
        return (tree, Scope(source)) if tree else None

    def _parse(self, source: Source, text: str | bytes | None) -> ast.Module | None:
        try:
            if text is None:
                if not os.path.isfile(source.file):
                    raise OSError  # a pipe can be read only once
                self._budget -= os.path.getsize(source.file)
                if self._budget < 0:
                    self._outlook.changes(f"has too much code to read, from {source.name} on", unknown=True)
                    return None
                self.own_files += [source.file] * source.own
                with open(source.file, "rb") as stream:
                    text = stream.read()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(text)
        except (OSError, SyntaxError, ValueError, MemoryError):
            self._outlook.changes(f"runs {source.file}, which cannot be read ahead", unknown=True)
            return None
