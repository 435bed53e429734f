"""Watches a template's collection, so that its forks can pass for ranks that collected by themselves.

A test module is imported once, before any rank exists. Some of its effects can be made right in each fork,
such as a temporary folder. A module with any other kind is named, and its ranks collect it themselves.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager

import pytest

from rankrun._model.stacks import is_library
from rankrun._rank.exit.finalizers import program_has_finalizers
from rankrun._testing.pytest.shims import import_effects
from rankrun._warm import safety
from rankrun._warm.shims import import_spies

_EXIT_WORK = "registers work for its exit"


class CollectionWatch:
    """A plugin that notes what each test file does as it is imported."""

    def __init__(self) -> None:
        self._exit_work = False
        self._problems: dict[str, str] = {}

    @contextmanager
    def watching(self, temp: str) -> Iterator[None]:
        """Goes around the whole of configuration and collection. `temp` is pytest's base folder."""
        with (
            import_effects.noting_exit_handlers(self._note_exit_handler),
            import_effects.temporary_folders_in(temp),  # a template is killed, so pytest must remove them
        ):
            yield
        import_effects.disarm_finalizers()  # a module's TemporaryDirectory must outlast the first rank

    def culprits(self) -> dict[str, str]:
        """Returns each file that forks cannot share, or else a description of it, with its problem."""
        if program_has_finalizers():
            return {"a test module or conftest file": "holds an object with a __del__ of its own"}
        return {"a conftest file or plugin": _EXIT_WORK} if self._exit_work else self._problems

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, None]:
        if not isinstance(collector, pytest.File) or collector.path.name == "__init__.py":
            yield
            return
        earlier_exit_work, self._exit_work = self._exit_work, False
        before = safety.problem()
        read: set[str] = set()
        with import_spies.variables(read.add):
            yield
        if (problem := safety.job_problem(read) or safety.problem()) != before or self._exit_work:
            self._problems[str(collector.path)] = problem or _EXIT_WORK
        self._exit_work = earlier_exit_work

    def _note_exit_handler(self, file: str) -> None:
        # Every rank would run it, on things that the ranks of later tests still need.
        self._exit_work |= not is_library(file)
