"""Runs marked tests from the pytest process: sends them to ranks, and announces the merged reports.

pytest runs none of a marked test's phases here. This plugin calls the reporting hooks in its stead, and
ends the fixtures that pytest would have ended after it, both in this process and on reused ranks.
"""

import os
import re
import sys
from collections.abc import Generator
from functools import partial
from itertools import count
from typing import Any
from warnings import WarningMessage

import pytest

from rankrun._base.errors import StartError, UsageError
from rankrun._testing import protocol
from rankrun._testing.gpus import TooFewGpus
from rankrun._testing.pool import RunRequest, SuitePosition, WorkerPool
from rankrun._testing.protocol import SETUP, TEARDOWN
from rankrun._testing.pytest import choices, identity
from rankrun._testing.pytest.merging import ReportMerger, Reports, made_up, warnings_of
from rankrun._testing.pytest.preloading import Preloader
from rankrun._testing.pytest.shims import builtin_plugins, marks, running
from rankrun._testing.pytest.shims.reports import add_section
from rankrun._testing.results import OrderResult
from rankrun._testing.settings import RanksSettings
from rankrun._wire.messages import NotPreloaded


class CallerPlugin:
    """Takes over the marked tests. The first of them registers it."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._choices = choices.read_choices(self._config)
        self._preloader = Preloader(session, self._choices.options)
        self._pool = WorkerPool(self._note_teardown)
        self._failed_teardowns: Reports = []  # of reused ranks, for the next teardown that is reported
        self._numbers = count()
        self._warned_of: list[NotPreloaded] = []
        self._config.add_cleanup(self._pool.close)

    def run(self, item: pytest.Item, following: pytest.Item | None) -> None:
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        *reports, teardown = self._reports(item, following)
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        if self._session.shouldfail or self._session.shouldstop:
            following = None
        hook.pytest_runtest_logreport(report=self._own_teardown(item, following, teardown))
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> None:
        """Ends the fixtures of reused ranks where an unmarked test is the last of their class or module."""
        if failed := self._advance(nextitem):
            texts = [
                "a fixture of the reused ranks failed in its teardown",
                *(it.longreprtext for it in failed),
            ]
            pytest.fail("\n\n".join(texts), pytrace=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, None]:
        try:
            self._advance(None)
        finally:
            self._pool.close()
        yield

    def _reports(self, item: pytest.Item, following: pytest.Item | None) -> Reports:
        """Runs the test with each of its counts. The first failure speaks for all, else the first skip."""
        try:
            every = choices.settings_of(item)
            if (reason := _skip_reason(item)) is not None:
                return _without_ranks(item, "skipped", reason)
            results = []
            for settings in every:
                results.append(self._on_ranks(item, following, settings))
                if any(report.failed for report in results[-1]):
                    return results[-1]
            return next((reports for reports in results if any(it.skipped for it in reports)), results[-1])
        except TooFewGpus as error:
            return _without_ranks(item, "skipped", str(error))
        except (UsageError, StartError) as error:
            return _without_ranks(item, "failed", f"rankrun: {error}")

    def _on_ranks(self, item: pytest.Item, following: pytest.Item | None, settings: RanksSettings) -> Reports:
        in_context = self._config.getoption("cov_context", None) == "test"
        request = RunRequest(
            settings,
            choices.limit_of(item, settings, self._choices),
            partial(self._preloader.for_file, str(item.path)),
            item.path,
            _position(following),
            test=item,
            item=partial(self._describe, item),
            debug=self._config.getoption("usepdb", False),
            measure=not item.get_closest_marker("no_cover"),
            coverage_context=f"{item.nodeid}|run" if in_context else None,
        )
        result = self._pool.run(request)
        for message in [*warnings_of(result), *self._learn(item, result)]:
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "nodeid": item.nodeid,
                    "when": "runtest",
                    "location": None,
                }
            )
        if result.accident and result.accident.report.status == "interrupted":
            pytest.exit("the ranks were stopped from outside, or by quitting the debugger")
        match result.refusal:
            case protocol.ExitPytest(reason, code):
                pytest.exit(reason, code)
            case protocol.CollectionDiffers() as found:
                return _without_ranks(item, "failed", identity.explain(item, found))
            case protocol.CannotRun(why, skip):
                return _without_ranks(item, "skipped" if skip else "failed", why)
        if self._config.getoption("capture", None) == "tee-sys":
            for (_, stream), text in result.output.items():
                (sys.stdout if stream == 1 else sys.stderr).write(text)
        return ReportMerger(item, result).test()

    def _describe(self, item: pytest.Item, to_new_ranks: bool) -> protocol.PytestItem:
        name = re.sub(r"\W", "_", item.name)[:30]
        return protocol.PytestItem(
            identity.key_of(item),
            list(item.location),
            identity.parameters_of(item),
            os.path.join(builtin_plugins.base_temp(self._config), f"{name}-{next(self._numbers)}"),
            self._preloader.command if to_new_ranks else None,
        )

    def _learn(self, item: pytest.Item, result: OrderResult) -> list[WarningMessage]:
        """Improves what later ranks find preloaded. Returns a warning for each new obstacle to that."""
        news = [left_out for left_out in result.not_preloaded if left_out not in self._warned_of]
        self._warned_of += news
        warnings = [pytest.PytestWarning(f"rankrun: {self._preloader.learn(left_out)}") for left_out in news]
        return [WarningMessage(warning, type(warning), str(item.path), 0) for warning in warnings]

    def _own_teardown(
        self, item: pytest.Item, following: pytest.Item | None, of_ranks: pytest.TestReport
    ) -> pytest.TestReport:
        """Ends the fixtures of earlier tests that end here, and adds their failures to the ranks' report."""

        def tear_down() -> None:
            with builtin_plugins.capturing(item, TEARDOWN):
                running.tear_down(self._session, following)

        own = pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(tear_down, "teardown"))
        of_ranks.sections += own.sections
        failed = [it for it in (of_ranks, *self._advance(following), own) if it.failed]
        first, *others = failed or [of_ranks]
        for report in others:
            add_section(first, "another teardown failed", report.longreprtext)
        of_ranks.outcome, of_ranks.longrepr = first.outcome, first.longrepr
        return of_ranks

    def _advance(self, following: pytest.Item | None) -> Reports:
        """Readies the reused ranks for the next test. Returns the teardowns that have failed on them."""
        self._pool.advance(_position(following))
        failed, self._failed_teardowns = self._failed_teardowns, []
        return failed

    def _note_teardown(self, item: pytest.Item, result: OrderResult) -> None:
        if (report := ReportMerger(item, result).lone_teardown()).failed:
            self._failed_teardowns.append(report)


def _position(item: pytest.Item | None) -> SuitePosition | None:
    return None if item is None else SuitePosition(item.path, item.parent, identity.key_of(item))


def _skip_reason(item: pytest.Item) -> str | None:
    try:
        return marks.skip_reason(item)
    except (Exception, pytest.fail.Exception):
        return None  # the condition may make sense on the ranks, which otherwise report its error


def _without_ranks(item: pytest.Item, outcome: Any, text: str) -> Reports:
    return [made_up(item, SETUP, outcome, text), made_up(item, TEARDOWN, "passed")]
