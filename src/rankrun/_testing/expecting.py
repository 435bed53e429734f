"""Tells the decorator which errors its running test is expected to raise.

An expected failure lets the other ranks run to their end, so it must be known before the test is over.
"""

from collections.abc import Callable
from unittest import TestCase

from rankrun._testing.shims import unittest_state

# The plugin keeps an entry here while a test with an xfail mark runs.
marks: list[Callable[[BaseException], bool]] = []


def is_expected(case: TestCase | None, error: BaseException) -> bool:
    return unittest_state.expects_failure(case) or any(expects(error) for expects in marks)
