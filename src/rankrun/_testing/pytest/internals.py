"""Every use of pytest's and pluggy's private parts. Tested with pytest 7.4 to 9."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any

import pytest
from _pytest.config import _prepareconfig
from _pytest.runner import runtestprotocol
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from rankrun._base.errors import UsageError


def parse(args: list[str], plugins: list[Any]) -> pytest.Config:
    return _prepareconfig(args, plugins)


def collect(config: pytest.Config) -> pytest.Session:
    """Begin a session that will never be finished, so that no plugin writes its results."""
    session = pytest.Session.from_config(config)
    config._do_configure()
    config.hook.pytest_sessionstart(session=session)
    config.hook.pytest_collection(session=session)
    return session


def keep_only(hook: Any, plugin: object) -> None:
    for other in {id(it.plugin): it.plugin for it in hook.get_hookimpls()}.values():
        if other is not plugin:
            hook._remove_plugin(other)


def run_phases(item: pytest.Item, following: pytest.Item | None) -> None:
    runtestprotocol(item, nextitem=following)


def unwind(session: pytest.Session, following: pytest.Item | None) -> None:
    """Tear down what the following test does not share."""
    session._setupstate.teardown_exact(following)


def skip_reason(item: pytest.Item) -> str | None:
    skip = evaluate_skip_marks(item)
    return skip.reason if skip else None


def crash_excuse(item: pytest.Item) -> str | None:
    """The reason of an xfail mark that applies and expects no particular exception."""
    xfail = None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
    return xfail.reason if xfail and xfail.raises is None else None


def xfail_expects(item: pytest.Item, error: BaseException) -> bool:
    xfail = None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
    if xfail is None or xfail.raises is None:
        return xfail is not None
    raises: Any = xfail.raises
    return isinstance(error, raises) if isinstance(raises, type | tuple) else bool(raises.matches(error))


def base_temp(config: pytest.Config) -> Path:
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    if factory is None:
        raise UsageError("tests on ranks need pytest's tmpdir plugin. Leave out -p no:tmpdir.")
    return factory.getbasetemp()


def move_base_temp(config: pytest.Config, path: Path) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._given_basetemp, factory._basetemp = path, None


def terminal_name(config: pytest.Config) -> str | None:
    """That of the standard input which pytest's capture has put aside."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    stdin = getattr(getattr(manager, "_global_capturing", None), "in_", None)
    fd = getattr(stdin, "targetfd_save", 0)
    return os.ttyname(fd) if os.isatty(fd) else None


def own_frames(traceback: TracebackType) -> TracebackType:
    """Cuts off the helpers at its end that pytest and unittest hide, such as pytest.fail."""
    last = entry = traceback
    while entry.tb_next:
        entry = entry.tb_next
        frame = entry.tb_frame
        if not (frame.f_locals.get("__tracebackhide__") or frame.f_globals.get("__unittest")):
            last = entry
    last.tb_next = None
    return traceback


def capturing(item: pytest.Item, phase: str) -> AbstractContextManager[object]:
    manager = item.config.pluginmanager.get_plugin("capturemanager")
    return manager.item_capture(phase, item) if manager else nullcontext()


@contextmanager
def noting_expected_failures(item: Any, note: Callable[[BaseException], object]) -> Iterator[None]:
    """pytest forgets the exception of a unittest.expectedFailure."""
    if not hasattr(item, "addExpectedFailure"):
        yield
        return
    plain = item.addExpectedFailure

    def add(case: object, info: Any, *more: Any) -> None:
        note(info[1])
        plain(case, info, *more)

    item.addExpectedFailure = add
    try:
        yield
    finally:
        del item.addExpectedFailure
