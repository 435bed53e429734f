"""Tells when the program has loaded a module, so that a rank need not import torch in order to watch it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_loaded(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls back with the module: now if a template loaded it, or once the program has.

    Name a submodule. Programs look for a package without importing it, and that would use up the call.
    """
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def notice_loaded() -> None:
    """Calls back for modules that have come into sys.modules without a finder, from a template's shelf."""
    for finder in sys.meta_path[::-1]:
        if isinstance(finder, _AfterImport) and finder.name in sys.modules and finder in sys.meta_path:
            sys.meta_path.remove(finder)
            finder.callback(sys.modules[finder.name])


class _AfterImport:
    """A finder that calls back when one module has been imported, and then removes itself."""

    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self.callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
