"""A TestReport still has the undocumented parts that the merge uses."""

import json

import pytest

from rankrun._testing.pytest.shims import reports


@pytest.fixture
def carried(pytester):
    """Runs a test, and returns its call's reports as they arrive from a rank."""

    def carried(source):
        pytester.makepyfile(f"import pytest\n{source}")
        recorder = pytester.inline_run()
        item = recorder.getcall("pytest_itemcollected").item
        sent = [it for it in recorder.getreports("pytest_runtest_logreport") if it.when == "call"]
        dumps = [reports.dump(item.config, report) for report in sent]
        return [(json.loads(dump), reports.load(item, dump)) for dump in dumps]

    return carried


def test_a_failure_keeps_its_place_and_takes_a_section(carried):
    [(data, report)] = carried(
        "def test_it(record_property):\n    record_property('k', print)\n    print('said')\n    1 / 0"
    )
    crash = reports.crash_of(report)
    assert (crash.lineno, crash.message) == (5, "ZeroDivisionError: division by zero")
    assert crash.path.endswith(".py") and data["outcome"] == "failed" and data["duration"] == report.duration
    assert report.sections == [("Captured stdout call", "said\n")]
    assert report.user_properties == [("k", str(print))]
    reports.add_section(report, "a title", "a text")
    assert reports.crash_of(report) is crash and report.longreprtext.endswith("a text")
    assert reports.xfail_reason(report) is reports.subtest_message(report) is None


def test_a_skip_keeps_its_tuple(carried):
    [(_, report)] = carried("def test_it():\n    pytest.skip('why')")
    assert isinstance(report.longrepr, tuple) and report.longrepr[1:] == (3, "Skipped: why")


def test_the_xfail_reason_decides_what_pytest_shows(carried, pytestconfig):
    def shown():
        return pytestconfig.hook.pytest_report_teststatus(report=report, config=pytestconfig)[0]

    [(data, report)] = carried("@pytest.mark.xfail(reason='why')\ndef test_it():\n    1 / 0")
    assert (reports.xfail_reason(report), data[reports.XFAIL_REASON], shown()) == ("why", "why", "xfailed")
    reports.set_xfail_reason(report, None)
    assert shown() == "skipped"


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="they came with pytest 9")
def test_a_subtest_is_told_from_its_test(carried):
    found = carried("def test_it(subtests):\n    with subtests.test('part'):\n        pass")
    assert [reports.subtest_message(report) for _, report in found] == ["part", None]
