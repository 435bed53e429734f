"""Collects tests in a template, and runs in each rank the ones that the caller orders.

A rank is a real pytest session, so fixtures and other plugins work as usual. Only its main loop and its
reporters are replaced.
"""

import os
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from warnings import WarningMessage

import pytest

from rankrun._base.text import shorten
from rankrun._rank.first_error import first_error
from rankrun._rank.link import AgentLink
from rankrun._shipping import relocation
from rankrun._testing import protocol
from rankrun._testing.protocol import CALL, EXPECTED, FAILED, LOST, PASSED, SETUP, SKIPPED, SUBTEST
from rankrun._testing.pytest import ON_RANK, identity
from rankrun._testing.pytest.forking import CollectionWatch
from rankrun._testing.pytest.replay import Replay
from rankrun._testing.pytest.shims import builtin_plugins, marks, reports, running
from rankrun._testing.shims import tracebacks
from rankrun._testing.worker import Worker, kind_of
from rankrun._wire.codec import decode

_LONGEST_WARNING = 1 << 19  # characters, which even escaped twice fit a message

_collected: list["_RankPlugin"] = []  # what a template leaves to its forks


def collect(data: str, serve: Callable[[], NoReturn]) -> dict[str, str]:
    """Collects in a branch of the template, and serves forks. It returns only with what forbids that."""
    request = decode(relocation.of_this_rank().in_json(data).encode())
    assert isinstance(request, protocol.CollectFiles)
    watch = CollectionWatch()
    with watch.watching(request.temp):
        replay = Replay(request.command, request.files, [watch])
    for module in request.then:
        __import__(module)
    if culprits := watch.culprits():
        return culprits
    _collected.append(_RankPlugin(replay))
    serve()


def run(link: AgentLink) -> None:
    """Serves as a rank's entry function. It collects the test's file, unless the template has."""
    worker = Worker(link)
    order, _ = worker.next_order()
    assert isinstance(order, protocol.RunTest) and order.item and order.item.command
    if _collected:
        plugin = _collected[0]
    else:
        try:
            plugin = _RankPlugin(Replay(order.item.command, [order.item.key[0]], []))
        except pytest.UsageError as error:
            why = f"pytest did not start on rank {link.rank}: {error}"
            return worker.refuse(protocol.CannotRun(why, skip=False))
    plugin.serve(worker, order, order.item.temp)


class _RankPlugin:
    """Takes the place of pytest's loop and of its reporters."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._config = replay, replay.session.config
        self._order: protocol.RunTest | protocol.TearDown
        self._item: pytest.Item  # the latest test
        self._error: BaseException | None = None  # behind the report that comes next
        self._expected: BaseException | None = None  # by unittest.expectedFailure
        self._subtests = 0
        self._warnings: set[protocol.WarningGiven] = set()  # that this test has sent
        self._config.pluginmanager.register(self)
        # Results are announced once, by the caller, when they have been merged.
        running.keep_only(self._config.hook.pytest_runtest_logreport, self)

    def serve(self, worker: Worker, first: protocol.RunTest, temp: str) -> None:
        """Carries out orders until the last. It goes through the loop's hook, which other plugins wrap."""
        self._worker, self._order = worker, first
        fixtures, link = self._config.stash[ON_RANK], worker.link
        fixtures.rank, fixtures.world_size = link.rank, int(link.variables["WORLD_SIZE"])
        os.makedirs(os.path.dirname(temp), mode=0o700, exist_ok=True)  # another node may lack it
        builtin_plugins.move_base_temp(self._config, Path(f"{temp}-rank{link.rank}"))
        self._config.hook.pytest_runtestloop(session=self._replay.session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        worker = self._worker
        with worker.stoppable():
            try:
                while self._obey() and not self._order.last:
                    self._order, _ = worker.next_order()
            except BaseException as error:
                worker.disconnect()
                worker.cleaning_up = True
                with suppress(Exception):
                    running.tear_down(session, None)
                if not isinstance(error, pytest.exit.Exception):
                    raise
                worker.refuse(protocol.ExitPytest(error.msg, error.returncode))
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
        if kind == FAILED and self._error:
            if (first := first_error(self._error)) is not self._error:
                reports.set_crash(report, first)
            if isinstance(self._order, protocol.RunTest) and self._order.debug:
                self._debug(report, first)
        self._error = None
        if (message := reports.subtest_message(report)) is not None:
            self._subtests += 1
            phase, point = SUBTEST, f"{self._subtests} {message}"
        elif phase == SETUP and kind != PASSED:
            point = f"{SETUP} {_place(report)}"  # only ranks that stop there have the same fixtures
        dumped = relocation.of_this_rank().back.in_json(reports.dump(self._config, report).decode())
        self._worker.report(phase, point, kind, dumped.encode())

    def pytest_warning_recorded(self, warning_message: WarningMessage, when: str) -> None:
        if when != "runtest":
            return
        it, category = warning_message, warning_message.category
        given = protocol.WarningGiven(
            category.__module__,
            category.__name__,
            shorten(str(it.message), _LONGEST_WARNING),
            it.filename,
            it.lineno,
        )
        if given not in self._warnings:
            self._warnings.add(given)
            self._worker.link.say(given)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        """Leaves pytest-timeout's limit to the caller, since an alarm cannot interrupt a collective."""
        if settings.func_only and self._worker.link.rank == 0:
            self._worker.link.say(protocol.SetLimit(settings.timeout))
        return True

    def _debug(self, report: pytest.TestReport, error: BaseException) -> None:
        """Opens the debugger before the rank disconnects, so that its peers are still where they were."""
        from rankrun._observers.debugger.shims.rank_pdb import post_mortem

        if error.__traceback__:
            print(report.longreprtext)
            post_mortem(self._worker.link, tracebacks.cut_after_own_frames(error.__traceback__))

    def _obey(self) -> bool:
        """Carries out the current order. Returns False if it was refused."""
        if isinstance(self._order, protocol.TearDown):
            self._tear_down(self._following())
        elif not self._run_test(self._order):
            return False
        self._worker.end()
        return True

    def _following(self) -> pytest.Item | None:
        """Finds the next test. Its file is collected only once a test in it comes to these ranks."""
        key = self._order.following
        return (self._replay.find(key) or self._replay.stand_in(key)) if key else None

    def _run_test(self, order: protocol.RunTest) -> bool:
        worker, replay, wanted = self._worker, self._replay, order.item
        assert wanted
        if wanted.key[0] not in replay.items:
            replay.collect_also(wanted.key[0])
            running.keep_only(self._config.hook.pytest_runtest_logreport, self)  # a new conftest may have one
        item = replay.find(wanted.key)
        parameters = None if item is None else identity.parameters_of(item, relocation.of_this_rank().back)
        if item is None or parameters != relocation.of_this_rank().back(wanted.parameters):
            names = list(replay.items.get(wanted.key[0], ()))
            worker.refuse(protocol.CollectionDiffers(worker.link.rank, names, replay.errors, parameters))
            return False
        if not worker.join(order):
            return False
        worker.begin()
        self._item, self._subtests, self._warnings = item, 0, set()
        self._config.stash[ON_RANK].shared = Path(f"{wanted.temp}-shared")
        running.set_location(item, wanted.location)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=self._following())
        return True

    def _tear_down(self, following: pytest.Item | None) -> None:
        """Ends fixtures between two tests, and reports that as another teardown of the latest."""
        self._worker.cleaning_up = True
        call = pytest.CallInfo.from_call(lambda: running.tear_down(self._item.session, following), "teardown")
        self._worker.cleaning_up = False
        self._error = call.excinfo.value if call.excinfo else None
        report = pytest.TestReport.from_item_and_call(self._item, call)
        report.sections, report.user_properties = [], []  # they have been reported
        self.pytest_runtest_logreport(report)


def _kind(report: pytest.TestReport, error: BaseException | None) -> str:
    """Sorts a report. pytest has judged xfail for this rank alone, so an unexpected pass is still a pass."""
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
