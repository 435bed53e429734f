"""CPython still shows a made-up traceback, and the runners still mark their own frames."""

import traceback
import unittest

import pytest

from rankrun._testing.shims import tracebacks


def body(fail):
    fail("here")


def names(entry):
    return [frame.name for frame in traceback.extract_tb(entry)]


def test_an_error_is_shown_at_a_line_of_a_function_that_never_ran():
    error = tracebacks.placed_in(KeyError(), body, body.__code__.co_firstlineno + 1)
    [frame] = traceback.extract_tb(error.__traceback__)
    assert (frame.filename, frame.name, frame.line) == (__file__, "body", 'fail("here")')
    shown = pytest.ExceptionInfo.from_exc_info((KeyError, error, error.__traceback__)).getrepr()
    assert '>       fail("here")' in str(shown)


def test_the_frames_of_an_assert_method_are_dropped():
    with pytest.raises(AssertionError) as caught:
        body(unittest.TestCase().assertFalse)
    assert names(caught.tb)[-1] == "assertFalse"
    tracebacks.drop_unittest_frames(caught.value)
    assert names(caught.tb)[-1] == "body"


@pytest.mark.parametrize("fail", [pytest.fail, unittest.TestCase().fail], ids=["pytest", "unittest"])
def test_a_runners_helper_is_cut_off(fail):
    with pytest.raises((AssertionError, pytest.fail.Exception)) as caught:
        body(fail)
    assert names(caught.tb)[-1] != "body"
    assert names(tracebacks.cut_after_own_frames(caught.tb))[-1] == "body"
