"""Runs marked tests from the pytest process: sends them to ranks, and announces the merged reports."""

import json
import os
import re
import sys
from collections.abc import Generator
from itertools import count
from typing import Any
from warnings import WarningMessage

import pytest

from rankrun._base.errors import StartError, UsageError
from rankrun._testing.pool import TooFewGpus, WorkerPool
from rankrun._testing.pytest import choices, identity
from rankrun._testing.pytest.merging import ReportMerger, Reports, made_up, warnings_of
from rankrun._testing.pytest.preloading import Preloader
from rankrun._testing.pytest.shims import builtin_plugins, marks, running
from rankrun._testing.pytest.shims.reports import add_section
from rankrun._testing.results import LOST, SETUP, TEARDOWN, TEARDOWN_TIME, OrderResult
from rankrun._testing.settings import Settings
from rankrun._testing.worker_job import WorkerJob
from rankrun._wire.messages import NotPreloaded


class _Kept:
    """Ranks that serve several tests of one module."""

    def __init__(self, workers: WorkerJob, item: pytest.Item, limit: float, scope: object) -> None:
        self.workers, self.item, self.limit = workers, item, limit
        self.scope = scope  # they hold no fixture that a test of this class or module could not share


class CallerPlugin:
    """A plugin, from the first marked test on."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._choices = choices.read_choices(self._config)
        self._preloader = Preloader(session, self._choices.options)
        self._pool = WorkerPool()
        self._kept: dict[Settings, _Kept] = {}
        self._leftovers: Reports = []  # failed teardowns of kept ranks
        self._numbers = count()
        self._noted: list[NotPreloaded] = []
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
        """An unmarked test may be the last of a class or module whose fixtures kept ranks hold."""
        if failed := self._unwind_kept(nextitem):
            texts = [
                "a fixture of the reused ranks failed in its teardown",
                *(it.longreprtext for it in failed),
            ]
            pytest.fail("\n\n".join(texts), pytrace=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, object, None]:
        try:
            self._unwind_kept(None)
        finally:
            self._pool.close()
        yield

    def _reports(self, item: pytest.Item, following: pytest.Item | None) -> Reports:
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

    def _on_ranks(self, item: pytest.Item, following: pytest.Item | None, settings: Settings) -> Reports:
        key = settings._replace(timeout=None)
        kept = self._kept.pop(key, None)
        workers = kept.workers if kept and kept.workers.is_waiting() else None
        order = {"replay": None if workers else self._preloader.replay}
        # Where the next test is not in this module, the ranks tear down everything with this one.
        stays = settings.reuse and following is not None and following.path == item.path
        order |= self._order(item, following if stays else None)
        workers = workers or self._pool.start(
            settings, self._preloader.for_file(str(item.path)), self._free_gpus
        )
        limit = choices.limit_of(item, settings, self._choices)
        order_result = workers.run(order, b"", limit, last=not stays)
        if kept and order_result.never_began:
            return self._on_ranks(item, following, settings)
        self._learn(item, workers, order_result)
        if order_result.accident and order_result.accident.report.status == "interrupted":
            pytest.exit("the ranks were stopped from outside, or by quitting the debugger")
        if order_result.refusal:
            return self._refused(item, *order_result.refusal)
        if stays and workers.alive:
            kept = _Kept(workers, item, limit, following and following.parent)
            if workers.in_step(order_result):
                self._kept[key] = kept
            else:
                self._unwind(kept, None, spoiled=True)
        if self._config.getoption("capture", None) == "tee-sys":
            for (_, stream), text in order_result.output.items():
                (sys.stdout if stream == 1 else sys.stderr).write(text)
        return ReportMerger(item, order_result).test()

    def _order(self, item: pytest.Item, following: pytest.Item | None) -> dict[str, Any]:
        name = re.sub(r"\W", "_", item.name)[:30]
        in_context = self._config.getoption("cov_context", None) == "test"
        return {
            "test": identity.key_of(item),
            "location": item.location,
            "parameters": identity.parameters_of(item),
            "following": identity.key_of(following),
            "temp": os.path.join(builtin_plugins.base_temp(self._config), f"{name}-{next(self._numbers)}"),
            "measure": not item.get_closest_marker("no_cover"),
            "context": f"{item.nodeid}|run" if in_context else None,
            "debug": self._config.getoption("usepdb", False),
        }

    def _learn(self, item: pytest.Item, workers: WorkerJob, order_result: OrderResult) -> None:
        if any(facts["dynamo"] for facts in order_result.facts.values()):
            self._preloader.preload_dynamo()
        warnings = warnings_of(order_result)
        for note in [note for note in workers.job.not_preloaded if note not in self._noted]:
            self._noted.append(note)
            warning = pytest.PytestWarning(f"rankrun: {self._preloader.learn(note)}")
            warnings.append(WarningMessage(warning, type(warning), str(item.path), 0))
        for message in warnings:
            recorded = {
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
            item.ihook.pytest_warning_recorded.call_historic(kwargs=recorded)

    def _refused(self, item: pytest.Item, kind: str, details: str) -> Reports:
        if kind == "exit":
            pytest.exit(*json.loads(details))
        if kind == "different":
            details = identity.explain(item, json.loads(details))
        return _without_ranks(item, "skipped" if kind == "skip" else "failed", details)

    def _own_teardown(
        self, item: pytest.Item, following: pytest.Item | None, of_ranks: pytest.TestReport
    ) -> pytest.TestReport:
        """This process, and kept ranks, may hold fixtures of earlier tests that end here."""

        def unwind() -> None:
            with builtin_plugins.capturing(item, TEARDOWN):
                running.tear_down(self._session, following)

        own = pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(unwind, "teardown"))
        of_ranks.sections += own.sections
        failed = [it for it in (of_ranks, *self._unwind_kept(following), own) if it.failed]
        first, *others = failed or [of_ranks]
        for report in others:
            add_section(first, "another teardown failed", report.longreprtext)
        of_ranks.outcome, of_ranks.longrepr = first.outcome, first.longrepr
        return of_ranks

    def _unwind_kept(self, following: pytest.Item | None) -> Reports:
        """Returns the teardowns that failed."""
        for key, kept in list(self._kept.items()):
            stays = following is not None and following.path == kept.item.path
            if not (stays and following and following.parent is kept.scope):
                del self._kept[key]
                if self._unwind(kept, following if stays else None):
                    self._kept[key] = kept
        failed, self._leftovers = self._leftovers, []
        return failed

    def _free_gpus(self) -> None:
        for key in [key for key in self._kept if key.gpus != 0]:
            self._unwind(self._kept.pop(key), None)

    def _unwind(self, kept: _Kept, following: pytest.Item | None, *, spoiled: bool = False) -> bool:
        """Whether the ranks can go on. Those out of step get little time, and may lose each other."""
        if not kept.workers.is_waiting():
            return False
        order = {"test": None, "following": identity.key_of(following)}
        limit = min(kept.limit, TEARDOWN_TIME) if spoiled else kept.limit
        order_result = kept.workers.run(order, b"", limit, last=following is None)
        report = ReportMerger(kept.item, order_result).unwinding()
        own_failure = any(step.kind != LOST for step in order_result.results.teardown())
        if report.failed and (own_failure or not spoiled):
            self._leftovers.append(report)
        kept.scope = following and following.parent
        if following is not None and not kept.workers.in_step(order_result):
            return self._unwind(kept, None, spoiled=True)
        return kept.workers.alive


def _skip_reason(item: pytest.Item) -> str | None:
    try:
        return marks.skip_reason(item)
    except (Exception, pytest.fail.Exception):
        return None  # the condition may make sense on the ranks, which otherwise report its error


def _without_ranks(item: pytest.Item, outcome: Any, text: str) -> Reports:
    return [made_up(item, SETUP, outcome, text), made_up(item, TEARDOWN, "passed")]
