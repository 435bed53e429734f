"""unittest's runner still keeps its state where the shim looks, and nowhere else."""

import pickle
import unittest

import pytest

from rankrun._testing.shims import unittest_state


def run(method, base=unittest.TestCase):
    case_class = type("Case", (base,), {"test_it": method})
    result = unittest.TestResult()
    unittest.TestSuite([case_class("test_it")]).run(result)
    return case_class, result


@pytest.mark.parametrize("base", [unittest.TestCase, unittest.IsolatedAsyncioTestCase])
def test_a_running_case_can_be_pickled_without_its_runner(base):
    def method(self):
        self.addCleanup(lambda: None)
        self.own = 1
        with self.subTest():
            before = dict(vars(self))
            with unittest_state.without_runner(self):
                assert pickle.loads(pickle.dumps(vars(self)))["own"] == 1
            assert vars(self) == before and unittest_state.method_name(self) == "test_it"

    case_class, result = run(method, base)
    assert result.wasSuccessful(), result.errors + result.failures
    assert {name for name in vars(case_class) if name[:2] != "__"} <= {"test_it", *unittest_state.OF_A_CLASS}


def test_an_expected_failure_can_be_seen_and_called_off():
    @unittest.expectedFailure
    def method(self):
        expected = unittest_state.expects_failure(self)
        unittest_state.expect_no_failure(self)
        raise KeyError(expected, unittest_state.expects_failure(self))

    [(_, text)] = run(method)[1].errors
    assert "KeyError: (True, False)" in text


def test_cleanups_come_latest_first_with_those_that_they_add():
    case, done = unittest.TestCase(), []
    unittest_state.forget_runner(case)
    case.addCleanup(lambda *, word: done.append(word), word="first")
    case.addCleanup(case.addCleanup, done.append, "added")
    for cleanup in unittest_state.take_cleanups(case):
        cleanup()
    assert done == ["added", "first"]
