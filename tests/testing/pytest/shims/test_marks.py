"""pytest still evaluates marks, and words an unexpected pass, as the shim expects."""

import pytest

from rankrun._testing.pytest.shims import marks, running


def marked(pytester, mark):
    return pytester.getitem(f"import pytest\n@pytest.mark.{mark}\ndef test_func(): pass")


@pytest.mark.parametrize(("condition", "reason"), [("1 < 2", "why"), ("1 > 2", None)])
def test_a_skip_mark_is_evaluated(pytester, condition, reason):
    assert marks.skip_reason(marked(pytester, f"skipif('{condition}', reason='why')")) == reason


@pytest.mark.parametrize(
    ("arguments", "crash", "expected"),
    [
        ("True", "why", [True, True]),
        ("False", None, [False, False]),
        ("raises=KeyError", None, [True, False]),
    ],
)
def test_an_xfail_mark_is_evaluated(pytester, arguments, crash, expected):
    item = marked(pytester, f"xfail({arguments}, reason='why')")
    assert marks.crash_excuse(item) == crash
    assert [marks.xfail_expects(item, error) for error in (KeyError(), OSError())] == expected


@pytest.mark.skipif(not hasattr(pytest, "RaisesExc"), reason="it came with pytest 8.4")
def test_an_xfail_mark_may_hold_a_matcher(pytester):
    item = marked(pytester, "xfail(raises=pytest.RaisesExc(OSError, match='full'))")
    assert [marks.xfail_expects(item, OSError(text)) for text in ("full", "gone")] == [True, False]


def test_an_unexpected_pass_is_told_from_a_failure(pytester):
    pytester.makepyfile(
        """
        import pytest, unittest

        @pytest.mark.xfail(strict=True)
        def test_strict(): pass

        def test_failing(): pytest.fail("plainly")

        class Case(unittest.TestCase):
            @unittest.expectedFailure
            def test_decorated(self): pass
        """
    )
    found = []

    class Judge:
        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, call):
            report = (yield).get_result()
            if report.failed:
                found.append(marks.is_unexpected_pass(report, call.excinfo and call.excinfo.value))

    pytester.inline_run(plugins=[Judge()])
    assert found == [True, False, True]


def test_the_exception_of_an_expected_failure_is_passed_on(pytester):
    pytester.makepyfile(
        """
        import unittest

        class Case(unittest.TestCase):
            @unittest.expectedFailure
            def test_it(self): raise KeyError("this")
        """
    )
    noted = []

    class Loop:
        def pytest_runtest_protocol(self, item):
            with marks.noting_expected_failures(item, noted.append):
                running.run_phases(item, None)
            return True

    pytester.inline_run(plugins=[Loop()]).assertoutcome(skipped=1)
    assert [repr(error) for error in noted] == ["KeyError('this')"]
