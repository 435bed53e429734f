"""What runs in the template and in the ranks of marked tests."""

import json
import os
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from warnings import WarningMessage

import pytest

from rankrun._rank.link import AgentLink
from rankrun._testing.protocol import Words
from rankrun._testing.pytest import ON_RANK, identity
from rankrun._testing.pytest.forking import CollectionWatch
from rankrun._testing.pytest.replay import Replay
from rankrun._testing.pytest.shims import builtin_plugins, marks, reports, running
from rankrun._testing.results import CALL, EXPECTED, FAILED, LOST, PASSED, SETUP, SKIPPED, SUBTEST
from rankrun._testing.shims import tracebacks
from rankrun._testing.worker import Worker, kind_of

_collected: list[tuple["_RankPlugin", CollectionWatch]] = []


def collect(given: dict[str, Any], serve: Callable[[], NoReturn]) -> dict[str, str]:
    """Collects as the template's last step, and serves forks. Returns only what forbids that."""
    watch = CollectionWatch()
    with watch.watching(given["temp"]):
        replay = Replay(given, given["files"], [watch])
    if culprits := watch.culprits():
        return culprits
    _collected.append((_RankPlugin(replay), watch))
    serve()


def run(link: AgentLink) -> None:
    """The ranks' entry."""
    worker = Worker(link)
    order, _ = worker.next_order()
    if _collected:
        runner, watch = _collected[0]
        watch.restore_seeds()
    else:
        try:
            runner = _RankPlugin(Replay(order["replay"], [order["test"][0]], []))
        except pytest.UsageError as error:
            return worker.refuse("error", f"pytest did not start on rank {link.rank}: {error}")
    runner.serve(worker, order)


class _RankPlugin:
    """A plugin that takes the place of pytest's loop and of its reporters."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._config = replay, replay.session.config
        self._item: pytest.Item | None = None
        self._error: BaseException | None = None  # behind the report that comes next
        self._expected: BaseException | None = None
        self._subtests = 0
        self._warnings: list[list[Any]] = []
        self._config.pluginmanager.register(self)
        # Results are announced once, by the caller, when they have been merged.
        running.keep_only(self._config.hook.pytest_runtest_logreport, self)

    def serve(self, worker: Worker, order: dict[str, Any]) -> None:
        self._worker, self._order = worker, order
        fixtures, link = self._config.stash[ON_RANK], worker.link
        fixtures.rank, fixtures.world_size = link.rank, int(link.variables["WORLD_SIZE"])
        os.makedirs(os.path.dirname(order["temp"]), mode=0o700, exist_ok=True)  # on another node
        builtin_plugins.move_base_temp(self._config, Path(f"{order['temp']}-rank{link.rank}"))
        self._config.hook.pytest_runtestloop(session=self._replay.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        worker = self._worker
        with worker.stoppable():
            try:
                while self._obey() and not self._order["last"]:
                    self._order, _ = worker.next_order()
            except BaseException as error:
                worker.part()
                worker.cleaning_up = True
                with suppress(Exception):
                    running.tear_down(session, None)
                if not isinstance(error, pytest.exit.Exception):
                    raise
                worker.refuse("exit", json.dumps([error.msg, error.returncode]))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        with marks.noting_expected_failures(item, lambda error: setattr(self, "_expected", error)):
            running.run_phases(item, nextitem)
        return True

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, None]:
        self._worker.cleaning_up = True
        yield
        self._worker.cleaning_up = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, None]:
        with pytest.MonkeyPatch.context() as patch:
            if call.excinfo and self._worker.raised(call.excinfo.value):
                patch.setattr(self._config.option, "tbstyle", "native")  # any other parses torch's source
            yield
        self._error = self._expected or (call.excinfo.value if call.excinfo else None)
        self._expected = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        phase = point = str(report.when)
        kind = _kind(report, self._error)
        if kind == FAILED and self._error and self._order.get("debug"):
            self._debug(report, self._error)
        self._error = None
        if (message := reports.subtest_message(report)) is not None:
            self._subtests += 1
            phase, point = SUBTEST, f"{self._subtests} {message}"
        elif phase == SETUP and kind != PASSED:
            point = f"{SETUP} {_place(report)}"  # only then do the ranks have the same fixtures
        self._worker.report(phase, point, kind, reports.dump(self._config, report))

    def pytest_warning_recorded(self, warning_message: WarningMessage, when: str) -> None:
        if when == "runtest":
            warning, kind = warning_message, warning_message.category
            place = [warning.filename, warning.lineno]
            self._warnings.append([kind.__module__, kind.__name__, str(warning.message), *place])

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        """An alarm cannot interrupt a collective, so the caller keeps the time."""
        if settings.func_only and self._worker.link.rank == 0:
            self._worker.link.say(Words(["limit", settings.timeout]))
        return True

    def _debug(self, report: pytest.TestReport, error: BaseException) -> None:
        """Before the rank parts, so that its peers are still where they were."""
        from rankrun._observers.debugger.shims.rank_pdb import post_mortem

        if error.__traceback__:
            print(report.longreprtext)
            post_mortem(self._worker.link, tracebacks.cut_after_own_frames(error.__traceback__))

    def _obey(self) -> bool:
        order, worker = self._order, self._worker
        following = self._replay.find(order["following"])
        if order["test"] is None:
            self._unwind(following)
        else:
            self._item = item = self._replay.find(order["test"])
            if item is None or identity.parameters_of(item) != order["parameters"]:
                worker.refuse("different", json.dumps(self._collection(item)))
                return False
            if not worker.join(order):
                return False
            worker.begin()
            self._config.stash[ON_RANK].shared = Path(f"{order['temp']}-shared")
            self._subtests = 0
            running.set_location(item, order["location"])
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        worker.end(warnings=self._warnings)
        self._warnings = []
        return True

    def _unwind(self, following: pytest.Item | None) -> None:
        item = self._item
        assert item is not None
        self._worker.cleaning_up = True
        call = pytest.CallInfo.from_call(lambda: running.tear_down(item.session, following), "teardown")
        self._worker.cleaning_up = False
        self._error = call.excinfo.value if call.excinfo else None
        report = pytest.TestReport.from_item_and_call(item, call)
        report.sections, report.user_properties = [], []  # they are an earlier test's
        self.pytest_runtest_logreport(report)

    def _collection(self, item: pytest.Item | None) -> dict[str, Any]:
        return {
            "rank": self._worker.link.rank,
            "names": list(self._replay.items.get(self._order["test"][0], ())),
            "errors": self._replay.errors,
            "parameters": item and identity.parameters_of(item),
        }


def _kind(report: pytest.TestReport, error: BaseException | None) -> str:
    """pytest has judged xfail for this rank alone. An unexpected pass here is still a pass."""
    expected = reports.xfail_reason(report) is not None
    if report.passed or (report.failed and report.when == CALL and marks.is_unexpected_pass(report, error)):
        return PASSED
    if report.skipped and not expected:
        return SKIPPED
    if error is not None and kind_of(error) == LOST:
        return LOST
    return EXPECTED if expected and report.skipped else FAILED


def _place(report: pytest.TestReport) -> str:
    crash = reports.crash_of(report)
    return f"{crash.path}:{crash.lineno}" if crash else str(report.longrepr)
