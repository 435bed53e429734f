"""Reads and edits the undocumented parts of a TestReport, and carries one between processes.

Merging the ranks' reports needs the `wasxfail` attribute, a failure's `reprcrash` and `addsection`, a
subtest's `context`, and the layout of what `pytest_report_to_serializable` returns.
"""

import json
from typing import Any

import pytest

APPLIES_TO = "pytest 7.4 to 9; subtests with pytest 9 or pytest-subtests"

XFAIL_REASON = "wasxfail"  # an attribute, and a key of the serialized form


def xfail_reason(report: pytest.TestReport) -> str | None:
    """Returns None unless the test was expected to fail."""
    reason: str | None = getattr(report, XFAIL_REASON, None)
    return reason


def set_xfail_reason(report: pytest.TestReport, reason: str | None) -> None:
    if reason is None:
        vars(report).pop(XFAIL_REASON, None)
    else:
        setattr(report, XFAIL_REASON, reason)


def crash_of(report: pytest.TestReport) -> Any:
    """Returns the `path`, `lineno` and `message` that the short summary shows, or None."""
    return getattr(report.longrepr, "reprcrash", None)


def set_crash(report: pytest.TestReport, error: BaseException) -> None:
    """Makes the short summary name this error. The change is in place, since the chain holds it too."""
    if (crash := crash_of(report)) and (own := pytest.ExceptionInfo.from_exception(error)._getreprcrash()):
        crash.path, crash.lineno, crash.message = own.path, own.lineno, own.message


def add_section(report: pytest.TestReport, title: str, text: str) -> None:
    """Adds to the failure itself, which is shown even where captured output is not."""
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longreprtext}\n\n{title}\n{text}".rstrip()


def subtest_message(report: pytest.TestReport) -> str | None:
    """Returns None unless the report is a subtest's."""
    if type(report) is pytest.TestReport or not hasattr(report, "context"):
        return None
    return str(getattr(report.context, "msg", ""))


def dump(config: pytest.Config, report: pytest.TestReport) -> bytes:
    """Returns a JSON object with a key for each attribute. A user's property may hold any object."""
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return json.dumps(data, default=str, skipkeys=True).encode()


def load(item: pytest.Item, dumped: bytes) -> pytest.TestReport:
    """Rebuilds a report as one of this item, with the tuples that JSON turned into lists."""
    data = json.loads(dumped)
    data.update(nodeid=item.nodeid, location=item.location)
    if isinstance(data["longrepr"], list):
        data["longrepr"] = tuple(data["longrepr"])
    for name in ("sections", "user_properties"):
        data[name] = [tuple(pair) for pair in data[name]]
    report: pytest.TestReport = item.config.hook.pytest_report_from_serializable(
        config=item.config, data=data
    )
    return report
