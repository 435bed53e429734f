"""Reads and replaces the state that unittest's runner keeps on a TestCase and its class.

A TestCase is pickled for the ranks in the middle of its run, and the runner's state holds its streams and
every other test. The ranks' merged result must also be judged as `expectedFailure` would judge it.
This relies on `_outcome.expecting_failure`, `_cleanups`, `_testMethodName` and the names listed below.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import TestCase

APPLIES_TO = "CPython 3.10 to 3.15"

_OF_AN_INSTANCE = (
    *("_outcome", "_subtest"),
    *("_asyncioRunner", "_asyncioTestContext"),  # from 3.11
    *("_asyncioTestLoop", "_asyncioCallsQueue", "_asyncioCallsTask"),  # before
)
# The last two are pytest's and abc's.
OF_A_CLASS = ("_class_cleanups", "tearDown_exceptions", "_classSetupFailed", "pytestmark", "_abc_impl")


def method_name(case: TestCase | None) -> str:
    return getattr(case, "_testMethodName", "")


def expects_failure(case: TestCase | None) -> bool:
    """Tells whether a method under `expectedFailure` is running."""
    return getattr(getattr(case, "_outcome", None), "expecting_failure", False)


def expect_no_failure(case: TestCase | None) -> None:
    """Keeps `expectedFailure` from taking the next error for the expected one."""
    if outcome := getattr(case, "_outcome", None):
        outcome.expecting_failure = False


def forget_runner(case: TestCase) -> None:
    """Leaves the case as if no runner had it, and with no clean-ups."""
    vars(case).update(dict.fromkeys(_OF_AN_INSTANCE), _cleanups=[])


@contextmanager
def without_runner(case: TestCase) -> Iterator[None]:
    """Gives the case a copy of its attributes that lacks the runner's. Changes to the copy are dropped."""
    own = vars(case)
    case.__dict__ = dict(own)
    try:
        forget_runner(case)
        vars(case).pop(method_name(case), None)  # pytest puts the bound method there
        yield
    finally:
        case.__dict__ = own


def take_cleanups(case: TestCase) -> Iterator[Callable[[], Any]]:
    """Yields what was given to `addCleanup`, the latest first. `doCleanups` would swallow their errors."""
    while cleanups := vars(case)["_cleanups"]:
        function, args, kwargs = cleanups.pop()
        yield partial(function, *args, **kwargs)
