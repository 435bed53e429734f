"""Collects a session, and runs or tears down its tests one at a time.

A rank runs what its caller orders, so it does by hand what pytest's main loop does. That takes
`Config._do_configure`, `runtestprotocol`, `Session._setupstate` and pluggy's `_remove_plugin`. It also
relies on an item's `callspec` and cached `location`, and on parametrizing by a name that no fixture has.
A session that collects twice makes new nodes for its folders, unless a hook gives it the old ones.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

APPLIES_TO = "pytest 7.4 to 9, pluggy 1"


def collect(config: pytest.Config) -> pytest.Session:
    """Begins a session that will never be finished, so that no plugin writes its results."""
    session = pytest.Session.from_config(config)
    config._do_configure()
    config.hook.pytest_sessionstart(session=session)
    config.hook.pytest_collection(session=session)
    return session


def collect_again(session: pytest.Session, folders: Mapping[Path, pytest.Collector]) -> None:
    """Collects `config.args` below these nodes, to which conftest's and packages' fixtures are tied."""

    class SameFolders:
        @pytest.hookimpl(tryfirst=True, optionalhook=True)
        def pytest_collect_directory(self, path: Path) -> pytest.Collector | None:
            return folders.get(path)

    plugins, plugin = session.config.pluginmanager, SameFolders()
    plugins.register(plugin)
    try:
        session.config.hook.pytest_collection(session=session)
    finally:
        plugins.unregister(plugin)


def is_folder(node: pytest.Collector) -> bool:
    """Tells whether `collect_again` can keep the node. Before pytest 8 it keeps none."""
    return isinstance(node, getattr(pytest, "Directory", ()))


def placeholder(parent: pytest.Collector, name: str) -> pytest.Item:
    """Makes an item that serves only as the following one of a teardown."""
    return _Placeholder.from_parent(parent, name=name)


class _Placeholder(pytest.Item):
    def runtest(self) -> None:
        raise NotImplementedError


def keep_only(hook: Any, plugin: object) -> None:
    """Takes every other plugin off one hook, and leaves it on the rest."""
    for other in {id(it.plugin): it.plugin for it in hook.get_hookimpls()}.values():
        if other is not plugin:
            hook._remove_plugin(other)


def run_phases(item: pytest.Item, following: pytest.Item | None) -> None:
    """Runs a test's set-up and call, and tears down what the following test does not share."""
    runtestprotocol(item, nextitem=following)


def tear_down(session: pytest.Session, following: pytest.Item | None) -> None:
    """Tears down the fixtures that the following test does not share."""
    session._setupstate.teardown_exact(following)


def set_location(item: pytest.Item, location: Sequence[Any]) -> None:
    """Fills the cached property, which each fork would otherwise work out by parsing the source."""
    vars(item)["location"] = tuple(location)


def add_parameter(metafunc: pytest.Metafunc, name: str, values: Sequence[object], ids: list[str]) -> None:
    """Parametrizes a test by a name that it does not take as an argument."""
    metafunc.fixturenames.append(name)
    metafunc.parametrize(name, values, ids=ids)


def parameters(item: pytest.Item) -> dict[str, Any]:
    return getattr(getattr(item, "callspec", None), "params", {})
