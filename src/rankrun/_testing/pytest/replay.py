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
    """Holds a session that has collected these files only. It is a plugin of that session.

    The `plugins` take part in this first collection alone.
    """

    def __init__(self, command: PytestCommand, files: list[str], plugins: list[object]) -> None:
        self.items: dict[str, dict[str, pytest.Item]] = {}
        self.errors: list[str] = []
        self._folders: dict[Path, pytest.Collector] = {}
        self._want(files)
        sys.argv[:] = command.argv
        with _quietly():
            every = [*command.plugins, self, *plugins]
            config = configuration.parse(command.args, every, command.options, command.xdist_worker)
            config.stash[ON_RANK] = RankFixtures()
            self._args = config.args
            config.args = list(filter(self._may_hold_tests, self._args))
            self.session = running.collect(config)
        self._first_only = list(plugins)
        for item in self.session.items:
            self.pytest_itemcollected(item)

    def collect_also(self, file: str) -> None:
        """Adds a file to the session, whose fixtures stay up."""
        config = self.session.config
        while self._first_only:
            config.pluginmanager.unregister(self._first_only.pop())
        self._want([file])
        self.errors.clear()
        config.args = list(filter(self._may_hold_tests, self._args))
        with _quietly():
            running.collect_again(self.session, self._folders)
        for item in self.session.items:
            self.pytest_itemcollected(item)

    def stand_in(self, key: ItemKey) -> pytest.Item:
        """Makes an item that shares as many fixtures as a test in a file which was not collected here."""
        folders = (self._folders[folder] for folder in Path(key[0]).parents if folder in self._folders)
        return running.placeholder(next(folders, self.session), key[1])

    def find(self, key: ItemKey | None) -> pytest.Item | None:
        return self.items.get(key[0], {}).get(key[1]) if key else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        is_package = collection_path.name == "__init__.py" and collection_path.parent in self._wanted
        return None if is_package or collection_path in self._wanted else True

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if running.is_folder(collector):
            self._folders[collector.path] = collector

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Keeps every test, even one that is deselected later: only the caller chooses."""
        self.items.setdefault(str(item.path), {})[identity.name_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.errors.append(f"{report.nodeid}: {report.longreprtext}")

    def _want(self, files: list[str]) -> None:
        self.items |= {file: {} for file in files}
        self._wanted = {part for file in map(Path, files) for part in (file, *file.parents)}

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
