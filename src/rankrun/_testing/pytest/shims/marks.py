"""Evaluates skip and xfail marks outside a test's run, and sees through pytest's own verdict on them.

A skip mark should start no ranks, and an xfail mark applies to the merged result, which no rank knows. So
this calls `_pytest.skipping`, recognises an unexpected pass by pytest's wording, and wraps
`TestCaseFunction.addExpectedFailure`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

APPLIES_TO = "pytest 7.4 to 9"


def skip_reason(item: pytest.Item) -> str | None:
    """Returns the reason of a skip or skipif mark that holds in this process."""
    skip = evaluate_skip_marks(item)
    return skip.reason if skip else None


def crash_excuse(item: pytest.Item) -> str | None:
    """Returns the reason of an xfail mark that applies and expects no particular exception."""
    xfail = _xfail(item)
    return xfail.reason if xfail and xfail.raises is None else None


def xfail_expects(item: pytest.Item, error: BaseException) -> bool:
    """Tells whether an xfail mark applies and excuses this error."""
    xfail = _xfail(item)
    if xfail is None or xfail.raises is None:
        return xfail is not None
    raises = xfail.raises
    return isinstance(error, raises) if isinstance(raises, type | tuple) else bool(raises.matches(error))


def is_unexpected_pass(report: pytest.TestReport, error: BaseException | None) -> bool:
    """Tells whether a call failed only since it passed, against a strict xfail or expectedFailure."""
    if error is None:
        return str(report.longrepr).startswith("[XPASS(strict)]")
    return isinstance(error, pytest.fail.Exception) and str(error.msg).startswith("Unexpected success")


@contextmanager
def noting_expected_failures(item: Any, note: Callable[[BaseException], object]) -> Iterator[None]:
    """Passes on the exception of a unittest.expectedFailure, which pytest forgets."""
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


def _xfail(item: pytest.Item) -> Any:
    return None if item.config.getoption("runxfail") else evaluate_xfail_marks(item)
