"""Runs a script, a module or a line of code as the interpreter itself would.

It does not use runpy, which frees the program's globals when it returns, and gloo's destructor can then
deadlock on the GIL. Spawned workers also need a lasting __main__ module.
"""

import builtins
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import CodeType
from typing import Any

from rankrun._base.errors import StartError
from rankrun._base.version import PYTHON
from rankrun._model.program import OWN_ENTRIES, Program
from rankrun._rank.link import AgentLink
from rankrun._rank.shims.python_frames import remember_source

_PLAIN_PATH = list(sys.path)
_HAS_CACHED = sys.version_info < (3, 15)
# The interpreter has these loaded before any program, so no file of the program's can replace them.
_ALWAYS_LOADED = {"abc", "codecs", "encodings", "io", "os", "rankrun", "site", "stat", "time", "__main__"}


class Importer:
    """Gives a process the sys.path of a program, and keeps what preloaded libraries added to it."""

    def __init__(self) -> None:
        self._entered = _PLAIN_PATH
        self._ours: frozenset[str] = frozenset()  # the modules that were loaded before any program's

    def enter(self, program: Program) -> None:
        """Switches to this program's path. A template does so too, and then each rank that it forks."""
        self._ours = self._ours or frozenset(sys.modules)
        added = [entry for entry in sys.path if entry not in self._entered]
        self._entered = _search_path(program)
        sys.path[:] = self._entered + added
        for entry in sys.path:  # importlib.invalidate_caches would write to a page for each package
            sys.path_importer_cache.pop(entry or os.getcwd(), None)
        if program.kind != "entry":
            _unshadow(sys.path[0], self._ours)


importer = Importer()


def load(name: str) -> Any:
    """Imports what "module:attribute" names."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def run_program(link: AgentLink) -> None:
    """Runs the rank's program. An entry is a front door's function, which gets the link."""
    if why := link.program.refusal(PYTHON):
        raise StartError(f"{sys.executable} on {os.uname().nodename}: {why}")
    run_main(link.program)
    if link.program.kind == "entry":
        load(link.program.target)(link)


def run_main(program: Program) -> None:
    """Runs a program as __main__. For an entry, that stays empty."""
    kind, target, namespace = program.kind, program.target, _fresh_main()
    sys.argv[:] = program.argv()
    if kind == "entry":
        return
    if kind == "code":
        remember_source("<string>", (source := program.source()).splitlines(True))
        exec(compile(source, "<string>", "exec", dont_inherit=True), namespace)
    elif kind == "module":
        spec = _runnable_module(target)
        sys.argv[0] = spec.origin or target
        exec(_adopt(spec, namespace), namespace)
    elif _is_archive(target):
        found = PathFinder.find_spec("__main__", [os.path.abspath(target)])
        if found is None:
            raise SystemExit(f"can't find '__main__' module in {target!r}")
        exec(_adopt(found, namespace), namespace)
    else:
        exec(_read_script(os.path.join(os.getcwd(), target), namespace), namespace)


def _search_path(program: Program) -> list[str]:
    if program.path is not None:
        return [it for entry in program.path for it in (_PLAIN_PATH if entry == OWN_ENTRIES else [entry])]
    if program.kind == "script" and _is_archive(program.target):
        return [os.path.abspath(program.target), *_PLAIN_PATH]
    if getattr(sys.flags, "safe_path", False):
        return list(_PLAIN_PATH)
    if program.kind == "script":
        return [os.path.dirname(os.path.realpath(program.target)), *_PLAIN_PATH]
    return [os.getcwd() if program.kind == "module" else "", *_PLAIN_PATH]


def _unshadow(folder: str, ours: frozenset[str]) -> None:
    """Forgets modules that only rankrun had loaded, where the program has a file of that name."""
    try:
        names = {name.removesuffix(".py") for name in os.listdir(folder or ".")}
    except OSError:
        return
    for name in (names & ours) - _ALWAYS_LOADED - set(sys.builtin_module_names):
        own = PathFinder.find_spec(name, [folder])
        if own and own.loader and own.origin != getattr(sys.modules.get(name), "__file__", None):
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]


def _is_archive(script: str) -> bool:
    return os.path.isdir(script) or script.endswith((".zip", ".pyz"))


def _fresh_main() -> dict[str, Any]:
    """Empties the real __main__, which preloaded libraries such as multiprocessing already refer to."""
    namespace = vars(sys.modules["__main__"])
    namespace.clear()
    namespace.update(__name__="__main__", __doc__=None, __package__=None, __spec__=None)
    namespace.update(__loader__=builtins.__loader__, __builtins__=builtins)
    if sys.version_info < (3, 14):  # from then on it would hide those that Python works out on demand
        namespace["__annotations__"] = {}
    return namespace


def _read_script(file: str, namespace: dict[str, Any]) -> CodeType:
    if file.endswith(".pyc"):
        compiled = SourcelessFileLoader("__main__", file)
        return _adopt(ModuleSpec("__main__", compiled, origin=file), namespace)
    namespace.update(__file__=file, __loader__=SourceFileLoader("__main__", file))
    if _HAS_CACHED:
        namespace["__cached__"] = None
    with open(file, "rb") as source:
        return compile(source.read(), file, "exec", dont_inherit=True)


def _runnable_module(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec if spec.submodule_search_locations is None else _runnable_module(f"{name}.__main__")


def _adopt(spec: ModuleSpec, namespace: dict[str, Any]) -> CodeType:
    """Gives __main__ the attributes of this module, and returns its code."""
    namespace.update(__file__=spec.origin, __loader__=spec.loader, __package__=spec.parent, __spec__=spec)
    if _HAS_CACHED:
        namespace["__cached__"] = spec.cached
    code: CodeType | None = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    if code is None:
        raise ImportError(f"{spec.name} has no Python code to run")
    return code
