"""Watches a template's collection, so that its forks can pass for ranks that collected by themselves."""

from collections.abc import Callable, Generator
from contextlib import ExitStack

import pytest

from rankrun._model.stacks import is_library
from rankrun._rank.exit.finalizers import program_has_finalizers
from rankrun._testing.pytest.shims import import_effects
from rankrun._warm.safety import ImportWatch


class Unfit(Exception):
    """Its text names each file whose ranks must collect by themselves, and why."""


class Collection:
    """A plugin, to be used around the whole of configuration and collection."""

    def __init__(self, temp: str) -> None:
        self._temp, self._patches = temp, ExitStack()
        self._exit_work = False
        self._problems: dict[str, str] = {}
        self._restorers: list[Callable[[], object]] = []

    def __enter__(self) -> "Collection":
        self._patches.enter_context(import_effects.saving_seeded(self._restorers))
        self._patches.enter_context(import_effects.noting_exit_handlers(self._registering))
        # A template is killed in the end, so its folders go where pytest will remove them.
        self._patches.enter_context(import_effects.temporary_folders_in(self._temp))
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._patches.close()
        if kind is not None:
            return
        if program_has_finalizers():
            raise Unfit("a test module or conftest file holds an object with a __del__ of its own")
        if self._exit_work:
            raise Unfit("a conftest file or plugin registers work for its exit")
        if self._problems:
            raise Unfit("; ".join(f"{file} {problem}" for file, problem in self._problems.items()))
        # A module's TemporaryDirectory must outlast the first rank that ends.
        import_effects.disarm_finalizers()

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

    def _registering(self, file: str) -> None:
        """Every rank would run it, on things that the ranks of later tests still need."""
        self._exit_work |= not is_library(file)
