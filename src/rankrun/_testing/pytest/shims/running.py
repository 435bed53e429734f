"""Collects a session, and runs or tears down its tests one at a time.

A rank runs what its caller orders, so it does by hand what pytest's main loop does. That takes
`Config._do_configure`, `runtestprotocol`, `Session._setupstate` and pluggy's `_remove_plugin`. It also
relies on an item's `callspec` and cached `location`, and on parametrizing by a name that no fixture has.
"""

from collections.abc import Sequence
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
