"""Watches a template's collection, so that its forks can pass for ranks that collected by themselves."""

import atexit
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Generator
from functools import partial, wraps
from typing import Any

import pytest

from rankrun._model.stacks import is_library
from rankrun._rank.exit.finalizers import program_has_finalizers
from rankrun._warm.safety import ImportWatch

# Modules with a global generator that a fork reseeds, and their functions to read and set its state.
_GENERATORS = {
    "random": ("seed", "getstate", "setstate"),
    "numpy.random": ("seed", "get_state", "set_state"),
}


class Unfit(Exception):
    """Its text names each file whose ranks must collect by themselves, and why."""


class Collection:
    """A plugin, to be used around the whole of configuration and collection."""

    def __init__(self, temp: str) -> None:
        self._temp: str | None = temp
        self._patch = pytest.MonkeyPatch()
        self._seeded: set[str] = set()
        self._torch_seed = _torch_seed()
        self._exit_work = False
        self._problems: dict[str, str] = {}
        self._restorers: list[Callable[[], object]] = []

    def __enter__(self) -> "Collection":
        if "numpy" in sys.modules:
            __import__("numpy.random")
        for name, (seed, _, _) in _GENERATORS.items():
            if name in sys.modules:
                self._spy(sys.modules[name], seed, partial(self._seeded.add, name))
        self._spy(atexit, "register", self._registering)
        plain = tempfile.mkdtemp

        def mkdtemp(suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
            """A template is killed in the end, so its folders go where pytest will remove them."""
            if dir is None and self._temp and not isinstance(suffix or prefix, bytes):
                os.makedirs(dir := self._temp, mode=0o700, exist_ok=True)
            return plain(suffix, prefix, dir)

        self._patch.setattr(tempfile, "mkdtemp", mkdtemp)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._patch.undo()
        self._temp = None
        if kind is not None:
            return
        if program_has_finalizers():
            raise Unfit("a test module or conftest file holds an object with a __del__ of its own")
        if self._exit_work:
            raise Unfit("a conftest file or plugin registers work for its exit")
        if self._problems:
            raise Unfit("; ".join(f"{file} {problem}" for file, problem in self._problems.items()))
        # A module's TemporaryDirectory must outlast the first rank that ends.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        for name in self._seeded:
            read, write = (getattr(sys.modules[name], function) for function in _GENERATORS[name][1:])
            self._restorers.append(partial(write, read()))
        if self._torch_seed not in (None, _torch_seed()):
            generator = sys.modules["torch"].default_generator
            self._restorers.append(partial(generator.set_state, generator.get_state()))

    def restore_seeds(self) -> None:
        """In a rank: what a module seeded as it was imported stays seeded."""
        for restore in self._restorers:
            restore()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, None]:
        if not isinstance(collector, pytest.File) or collector.path.name == "__init__.py":
            yield
            return
        watch, earlier_exit_work, self._exit_work = ImportWatch(), self._exit_work, False
        before = watch.problem()
        watch.start()
        yield
        watch.stop()
        if (problem := watch.problem()) != before or self._exit_work:
            self._problems[str(collector.path)] = problem or "registers work for its exit"
        self._exit_work = earlier_exit_work

    def _registering(self) -> None:
        """Every rank would run it, on things that the ranks of later tests still need."""
        self._exit_work |= not is_library(sys._getframe(2).f_code.co_filename)

    def _spy(self, module: object, name: str, note: Callable[[], object]) -> None:
        plain = getattr(module, name)

        @wraps(plain)
        def spy(*args: Any, **kwargs: Any) -> Any:
            note()
            return plain(*args, **kwargs)

        self._patch.setattr(module, name, spy)


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return torch.default_generator.initial_seed() if torch else None
