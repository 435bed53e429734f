"""Finds workers for each test, and keeps those of `reuse` from one test to the next.

Both front ends go through here. Workers are kept for a *family* of tests, which is a module under pytest
and a class under unittest, and for one value of the RanksSettings. With `reuse="session"` they are kept for
all families, so for them the table's "family" is the whole session.

    workers   event                                                     next
    none      a test                                                    running, in a new job
    kept      a test of their family and settings                       running
    running   the test ends, and another of the family may follow       kept if in step, else dismissed
    running   the test ends otherwise, or the job does                  none
    running   one of the kept turns out to have been killed meanwhile   none, and the test runs again
    running   an injected fault ends the test                           running the same test, in a new job
    kept      the next test is in another scope of the family           kept, after a TearDown of the old one
    kept      the family ends, or another test needs their GPUs         dismissed

To be dismissed is to get a last TearDown. Workers that are out of step and hold no fixtures are stopped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rankrun._driver.api import RankPool
from rankrun._testing import faults, measuring
from rankrun._testing.protocol import LOST, ItemKey, PytestItem, RunTest, TearDown
from rankrun._testing.results import TEARDOWN_TIME, OrderResult
from rankrun._testing.settings import RanksSettings
from rankrun._testing.tracker import IsExpected
from rankrun._testing.worker_job import WorkerJob, WorkerSpec

_ALL_FAMILIES = object()


class SuitePosition(NamedTuple):
    """Where a test stands in its suite."""

    family: object
    scope: object = None  # the class or module whose fixtures it shares
    key: ItemKey | None = None  # by which the ranks find it


class RunRequest(NamedTuple):
    """One test, as a front end asks for it."""

    settings: RanksSettings
    limit: float  # seconds
    spec: Callable[[], WorkerSpec]  # is asked only for a new job
    family: object
    following: SuitePosition | None  # the next test, if there may be one
    test: object = None  # the front end's own, which `on_teardown` gets back
    item: Callable[[bool], PytestItem] | None = None  # is told whether the ranks are new
    payload: bytes = b""
    is_expected: IsExpected | None = None
    debug: bool = False
    measure: bool = True  # its coverage, if the caller measures its own
    coverage_context: str | None = None


class _Kept(NamedTuple):
    workers: WorkerJob
    test: object  # the last that they ran, and its limit
    limit: float
    scope: object  # they hold no fixture that a test in this scope could not share
    family: object  # that of their last test


class WorkerPool:
    """Runs the tests of one process. The agents, and so the imports, last until it is closed."""

    def __init__(self, on_teardown: Callable[[Any, OrderResult], object] | None = None) -> None:
        """Takes `on_teardown` where ranks hold fixtures. It gets their last test and a TearDown's result."""
        self._ranks = RankPool()
        self._on_teardown = on_teardown
        self._kept: dict[tuple[object, RanksSettings], _Kept] = {}

    def run(self, request: RunRequest) -> OrderResult:
        """Runs a test. Raises TooFewGpus, UsageError or StartError."""
        settings, following = request.settings, request.following
        family = _ALL_FAMILIES if settings.reuse == "session" else request.family
        if not (settings.reuse and _belongs(following, family)):
            following = None
        key = family, settings._replace(timeout=None)
        kept = self._kept.pop(key, None)
        workers = kept.workers if kept and kept.workers.is_waiting() else None
        is_new = workers is None
        order = RunTest(
            settings.backend,
            settings.gpus or 0,
            last=following is None,
            following=following.key if following else None,
            coverage=measuring.wanted() if request.measure else None,
            debug=request.debug,
            item=request.item(is_new) if request.item else None,
            loads=bool(kept and kept.family != request.family),
        )
        workers = workers or WorkerJob(self._ranks, settings, request.spec(), self._free_gpus)
        result = workers.run(order, request.limit, request.payload, request.is_expected)
        measuring.merge(result.coverage, request.coverage_context)
        if settings.inject and faults.needs_second_run(result, settings.inject):
            unharmed = settings._replace(inject=())
            workers = WorkerJob(self._ranks, unharmed, request.spec(), self._free_gpus, is_restart=True)
            again = workers.run(order, request.limit, request.payload, request.is_expected)
            measuring.merge(again.coverage, request.coverage_context)
            return faults.after(result, again)
        if result.killed_beforehand and not is_new:
            return self.run(request)
        if following:
            kept = _Kept(workers, request.test, request.limit, following.scope, request.family)
            self._keep(key, kept, result)
        return result

    def advance(self, following: SuitePosition | None) -> None:
        """Has kept workers tear down what the next test does not share. None dismisses them all."""
        for key, kept in list(self._kept.items()):
            if following is None or not _belongs(following, key[0]):
                self._tear_down(self._kept.pop(key), None)
            elif following.scope is not kept.scope and (
                result := self._tear_down(self._kept.pop(key), following)
            ):
                self._keep(key, kept._replace(scope=following.scope), result)

    def close(self) -> None:
        """Ends all workers, with no teardown, and their agents."""
        self._ranks.close()

    def _keep(self, key: tuple[object, RanksSettings], kept: _Kept, after: OrderResult) -> None:
        if kept.workers.in_step(after):
            self._kept[key] = kept
        elif self._on_teardown:
            self._tear_down(kept, None, out_of_step=True)
        else:
            kept.workers.stop()  # they hold no fixtures, and may never leave by themselves

    def _free_gpus(self) -> None:
        for family, settings in list(self._kept):
            if settings.gpus != 0:
                self._tear_down(self._kept.pop((family, settings)), None)

    def _tear_down(
        self, kept: _Kept, following: SuitePosition | None, *, out_of_step: bool = False
    ) -> OrderResult | None:
        """Gives a TearDown, if the workers are still there."""
        if not kept.workers.is_waiting():
            return None
        # Only fixtures deserve the test's own limit, and theirs may hang once the ranks are out of step.
        limit = kept.limit if self._on_teardown and not out_of_step else min(kept.limit, TEARDOWN_TIME)
        order = TearDown(following is None, following.key if following else None, measuring.wanted())
        result = kept.workers.run(order, limit)
        measuring.merge(result.coverage, None)
        # Ranks that are out of step may well lose each other, which is no news.
        is_news = not out_of_step or any(step.kind != LOST for step in result.steps.teardown())
        if self._on_teardown and is_news:
            self._on_teardown(kept.test, result)
        return result


def _belongs(test: SuitePosition | None, family: object) -> bool:
    return test is not None and (family is _ALL_FAMILIES or family == test.family)
