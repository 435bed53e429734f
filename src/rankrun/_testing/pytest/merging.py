"""Makes one set of pytest reports from those of all ranks.

Reporters and other plugins expect one report for each phase of a test. `results` decides which rank's
leads; here it gets the other ranks' failures, output and properties added.
"""

import json
import sys
import time
from typing import Any, Literal
from warnings import WarningMessage

import pytest

from rankrun._base.text import STREAMS
from rankrun._model.stack_groups import name_ranks
from rankrun._model.symptoms import symptom_of
from rankrun._testing.protocol import CALL, LOST, PASSED, SETUP, SKIPPED, SUBTEST, TEARDOWN
from rankrun._testing.pytest.shims import marks, reports
from rankrun._testing.results import OrderResult, StepResult
from rankrun._testing.wording import StepFailure, accident_text, notes_on

Reports = list[pytest.TestReport]


def made_up(
    item: pytest.Item, phase: Any, outcome: Literal["passed", "failed", "skipped"], text: str | None = None
) -> pytest.TestReport:
    """Makes a report that no rank sent."""
    reason: Any = text
    if outcome == "skipped":
        reason = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {text}"
    keywords: Any = dict.fromkeys(item.keywords, 1)
    now = time.time()
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, reason, phase, start=now, stop=now
    )


def warnings_of(result: OrderResult) -> list[WarningMessage]:
    """Rebuilds the ranks' warnings, each once however many ranks gave it."""
    messages = []
    for module, name, text, file, line in dict.fromkeys(result.warnings):
        try:
            warning = getattr(sys.modules[module], name)(text)
        except Exception:
            warning = None
        if not isinstance(warning, Warning) or str(warning) != text:
            warning = Warning(f"{name}: {text}")
        messages.append(WarningMessage(warning, type(warning), file, line))
    return messages


class ReportMerger:
    """Merges the reports of one order."""

    def __init__(self, item: pytest.Item, result: OrderResult) -> None:
        self._item, self._result, self._steps = item, result, result.steps
        self._data = {step: json.loads(step.payload) for step in self._steps.all}
        self._accident_phase = result.accident_phase() if result.accident else None
        # A rank's last report holds the sections and properties of its earlier phases too.
        last = {step.rank: self._data[step] for step in self._steps.all if step.phase != SUBTEST}
        self._sections: list[tuple[str, str]] = []
        self._properties: list[Any] = []
        for rank in range(self._steps.size):
            own = [
                (f"Captured {name}", result.output.get((rank, stream))) for stream, name in STREAMS.items()
            ]
            data = last.get(rank, {})
            own += [(title, _tidy(text)) for title, text in data.get("sections", ())]
            self._sections += [(f"{title} rank {rank}", text) for title, text in own if text]
            recorded = map(tuple, data.get("user_properties", ()))
            self._properties += [pair for pair in recorded if pair not in self._properties]

    def test(self) -> Reports:
        """Returns a test's reports in pytest's own order, so with the teardown last."""
        subtests = [self._lead(steps, whole=False) for steps in self._steps.subtests()]
        setup, body = self._passed(SETUP), self._body()
        failed = sum(report.failed for report in subtests)
        if failed and (body is None or not body.failed):
            body = made_up(
                self._item, CALL, "failed", f"contains {failed} failed subtest{'s' * (failed > 1)}"
            )
        if body is not None and body.when == SETUP:
            setup, body = body, None
        phases = [setup, *([body] if body else [])]
        for report in phases:
            self._complete(report)
        setup.duration += self._result.start_up
        return [setup, *subtests, *phases[1:], self._teardown()]

    def _teardown(self) -> pytest.TestReport:
        steps = self._steps.teardown()
        report = self._lead(steps) if steps else self._passed(TEARDOWN)
        if self._accident_phase == TEARDOWN:
            report = self._with_accident(
                report if report.failed and steps[0].kind != LOST else None, TEARDOWN
            )
        self._complete(report)
        return report

    def lone_teardown(self) -> pytest.TestReport:
        """Returns the report of a TearDown, to which any accident belongs."""
        self._accident_phase = TEARDOWN if self._result.accident else None
        return self._teardown()

    def _body(self) -> pytest.TestReport | None:
        """Returns the report of the call, or of a set-up that did not pass."""
        steps = self._steps.body()
        if self._accident_phase in (SETUP, CALL):
            lead = None if self._result.accident_leads else self._lead(steps)
            return self._with_accident(lead, self._accident_phase)
        if steps:
            return self._lead(steps)
        if self._result.deserted:
            return made_up(self._item, CALL, "failed", self._result.deserted)
        return self._passed(CALL) if self._steps.of(CALL) else None

    def _passed(self, phase: str) -> pytest.TestReport:
        """Returns the most telling pass: an xfail mark may hold on some ranks only."""
        steps = [step for step in self._steps.of(phase) if step.kind == PASSED]
        if not steps:
            return made_up(self._item, phase, "passed")
        data = self._data
        return self._read(
            max(steps, key=lambda it: (data[it]["outcome"] == "failed", reports.XFAIL_REASON in data[it]))
        )

    def _lead(self, steps: list[StepResult], *, whole: bool = True) -> pytest.TestReport:
        """Returns the first step's report with notes on the others, as the `whole` test's or a subtest's."""
        report = self._read(steps[0])
        if whole and steps[0].phase == SUBTEST:  # it cut the test short
            part, report = report, made_up(self._item, CALL, "passed")
            report.outcome, report.longrepr = part.outcome, part.longrepr
            reports.set_xfail_reason(report, reports.xfail_reason(part))
        if steps[0].kind in (PASSED, SKIPPED):
            return report
        failures = [StepFailure(step, *_texts(self._read(step))) for step in steps]
        for title, text in notes_on(failures, self._steps):
            reports.add_section(report, title, text)
        crash = reports.crash_of(report)
        alike = [failure.step.rank for failure in failures if failure.summary == failures[0].summary]
        if crash and len(alike) < self._steps.size:
            crash.message = f"{name_ranks(alike)}: {crash.message}"
        return report

    def _with_accident(self, lead: pytest.TestReport | None, phase: str) -> pytest.TestReport:
        """Adds the accident to the leading failure, or else makes it the failure."""
        text = accident_text(self._result)
        if lead is not None:
            reports.add_section(lead, "afterwards", text)
            return lead
        report = made_up(self._item, phase, "failed", text)
        report.duration = self._result.seconds
        excusable = self._result.crashed and phase != TEARDOWN and self._result.begun
        if excusable and (reason := marks.crash_excuse(self._item)) is not None:
            report.outcome = "skipped"
            reports.set_xfail_reason(report, reason)
        return report

    def _complete(self, report: pytest.TestReport) -> None:
        """Gives a report the slowest rank's duration, and the sections and properties of all."""
        durations = [self._data[step]["duration"] for step in self._steps.of(str(report.when))]
        report.duration = max([report.duration, *durations])
        # pytest adds the teardown's own sections to a failure.
        report.sections = [it for it in self._sections if report.when == TEARDOWN or TEARDOWN not in it[0]]
        report.user_properties = list(self._properties)

    def _read(self, step: StepResult) -> pytest.TestReport:
        return reports.load(self._item, step.payload)


def _tidy(log: str) -> str:
    """Drops torch's long log line for each lost connection, which would bury the cause."""
    return "\n".join(
        line for line in log.split("\n") if not ("c10d-NullHandler" in line and symptom_of(line))
    )


def _texts(report: pytest.TestReport) -> tuple[str, str]:
    """Returns a failure in short and in full."""
    crash = reports.crash_of(report)
    text = report.longreprtext
    return f"{crash.path}:{crash.lineno}: {crash.message}" if crash else text, text
