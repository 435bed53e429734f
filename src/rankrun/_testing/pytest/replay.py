"""Repeats the caller's configuration and collection, in a template or else in a rank.

pytest's items cannot be pickled. So, as under pytest-xdist, each process builds its own, and tests travel
by name.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from rankrun._testing.protocol import ItemKey, PytestCommand
from rankrun._testing.pytest import ON_RANK, RankFixtures, identity
from rankrun._testing.pytest.shims import configuration, running


class Replay:
    """Holds a session that has collected these files only. It is a plugin of that session."""

    def __init__(self, command: PytestCommand, files: list[str], plugins: list[object]) -> None:
        self.items: dict[str, dict[str, pytest.Item]] = {file: {} for file in files}
        self.errors: list[str] = []
        self._wanted = {part for file in map(Path, files) for part in (file, *file.parents)}
        sys.argv[:] = command.argv
        with _quietly():
            plugins = [*command.plugins, self, *plugins]
            config = configuration.parse(command.args, plugins, command.options, command.xdist_worker)
            config.stash[ON_RANK] = RankFixtures()
            config.args = [arg for arg in config.args if self._may_hold_tests(arg)]
            self.session = running.collect(config)
        for item in self.session.items:
            self.pytest_itemcollected(item)

    def find(self, key: ItemKey | None) -> pytest.Item | None:
        return self.items.get(key[0], {}).get(key[1]) if key else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        is_package = collection_path.name == "__init__.py" and collection_path.parent in self._wanted
        return None if is_package or collection_path in self._wanted else True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Keeps every test, even one that is deselected later: only the caller chooses."""
        self.items.setdefault(str(item.path), {})[identity.name_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.errors.append(f"{report.nodeid}: {report.longreprtext}")

    def _may_hold_tests(self, arg: str) -> bool:
        path = Path(os.path.abspath(arg.partition("::")[0]))
        return path in self._wanted or not path.is_file()


@contextmanager
def _quietly() -> Iterator[None]:
    """Discards all output, which the caller has shown already."""
    saved = {fd: os.dup(fd) for fd in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for fd in saved:
            os.dup2(nowhere.fileno(), fd)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
