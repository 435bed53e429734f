"""Declares the options, marker, hooks and fixtures. pytest loads this through rankrun's entry point.

Every suite on the machine pays for this module, so all else is imported by the first marked test.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from rankrun._testing.pytest import ON_RANK, SURROUNDINGS, TIMER, RankFixtures, Surroundings

if TYPE_CHECKING:
    from rankrun._testing.pytest.caller import CallerPlugin

_CALLER: pytest.StashKey[CallerPlugin] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankrun", "tests marked with ranks")
    timeout = "seconds that a test on ranks may take (default: 60)"
    group.addoption("--ranks-timeout", metavar="SECONDS", help=timeout)
    group.addoption("--ranks-hosts", metavar="HOSTS", help="nodes for the ranks, as in rankrun --hosts")
    group.addoption("--ranks-via", metavar="WAY", help="how nodes are reached, as in rankrun --via")
    group.addoption("--ranks-cmd", metavar="WORDS", help="what reaches the nodes, as in rankrun --cmd")
    group.addoption("--ranks-image", metavar="IMAGE", help="the ranks' container, as in rankrun --image")
    group.addoption("--ranks-pod-template", metavar="FILE", help="as in rankrun --pod-template")
    warm = "seconds for which the ranks' libraries stay imported, for the next pytest"
    group.addoption("--ranks-keep-warm", metavar="SECONDS", help=warm)
    parser.addini("ranks_timeout", timeout)
    parser.addini("ranks_keep_warm", warm)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(n, ..., backend='auto', timeout=None, gpus=None, reuse=False, framework='torch', inject=()): "
        "run the test on n ranks with the process group ready; once for each count if there are several. "
        "reuse=True keeps the ranks for the module, and reuse='session' for all modules. "
        "inject='kill:rank=1,step=5' makes that fault, and runs the test again if the fault ends it",
    )
    seconds = ("ranks_timeout", "ranks_keep_warm")
    if any(map(config.getoption, (*seconds, "ranks_hosts", "ranks_via"))) or any(map(config.getini, seconds)):
        from rankrun._testing.pytest.choices import read_choices

        read_choices(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("ranks")
    if mark and len(mark.args) > 1:
        from rankrun._testing.pytest.choices import parametrize

        parametrize(metafunc, mark)


def pytest_collection_finish(session: pytest.Session) -> None:
    # By way of its twin, or a template that collects would take this for a use of every variable.
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}
    session.config.stash[SURROUNDINGS] = Surroundings(env, list(sys.path))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Takes a marked test out of pytest's hands."""
    if not _goes_to_ranks(item):
        return None
    config = item.config
    if _CALLER not in config.stash:
        from rankrun._base.lazy import importing

        with importing():
            from rankrun._testing.pytest.caller import CallerPlugin

        config.stash[_CALLER] = CallerPlugin(item.session)
        config.pluginmanager.register(config.stash[_CALLER])
    config.stash[_CALLER].run(item, nextitem)
    return True


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fails a marked test that is about to run in this process, where it could pass unnoticed."""
    if _goes_to_ranks(item):
        pytest.fail(
            "another plugin took this test over, so it would not run on ranks. Turn that one off for it.",
            pytrace=False,
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Tells the unittest decorator which of its ranks' errors an xfail mark excuses."""
    if "rankrun.testing" in sys.modules and item.get_closest_marker("xfail"):
        from rankrun._testing import expecting
        from rankrun._testing.pytest.shims.marks import xfail_expects

        expecting.marks.append(lambda error: xfail_expects(item, error))
        item.addfinalizer(expecting.marks.pop)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """Keeps an xfail mark from excusing the unittest decorator's Unfinished, such as a time-out."""
    outcome = yield
    if call.excinfo and call.excinfo.type.__module__ == "rankrun._testing.unittest.methods":
        from rankrun._testing.pytest.shims import reports

        report = outcome.get_result()
        if reports.xfail_reason(report) is not None:
            reports.set_xfail_reason(report, None)
            report.outcome = "failed"


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> bool | None:
    """Makes pytest-timeout's limit the job's, since its own alarm would not say where the ranks were."""
    if not _goes_to_ranks(item):
        return None
    item.stash[TIMER] = settings.timeout
    return True


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This rank's number, from 0. Needs the ranks marker."""
    return _fixtures(request).rank


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """How many ranks run the test. Needs the ranks marker."""
    return _fixtures(request).world_size


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new folder that is the same for all ranks of the test. Needs the ranks marker."""
    path = _fixtures(request).shared
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def _goes_to_ranks(item: pytest.Item) -> bool:
    return item.get_closest_marker("ranks") is not None and ON_RANK not in item.config.stash


def _fixtures(request: pytest.FixtureRequest) -> RankFixtures:
    if ON_RANK not in request.config.stash:
        pytest.fail(
            f"the fixture {request.fixturename!r} exists only on ranks. "
            "Mark the test with @pytest.mark.ranks(2), or another count.",
            pytrace=False,
        )
    return request.config.stash[ON_RANK]
