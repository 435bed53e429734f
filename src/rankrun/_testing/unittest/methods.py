"""Runs a test method on ranks, and gives its caller the merged result in unittest's own terms."""

import atexit
import os
import pickle
import sys
import unittest
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from rankrun._base.errors import StartError, UsageError
from rankrun._base.text import STREAMS
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan, Program
from rankrun._plan.preloading import for_own_entry
from rankrun._testing import expecting
from rankrun._testing.gpus import TooFewGpus
from rankrun._testing.pool import RunRequest, SuitePosition, WorkerPool
from rankrun._testing.protocol import EXPECTED, PASSED, SKIPPED, CannotRun
from rankrun._testing.results import OrderResult, StepResult
from rankrun._testing.settings import DEFAULT_TIMEOUT, RanksSettings, read_settings
from rankrun._testing.shims import unittest_state
from rankrun._testing.shims.tracebacks import placed_in
from rankrun._testing.unittest import bodies, case_pickle
from rankrun._testing.unittest.rank import MethodReport
from rankrun._testing.wording import StepFailure, accident_text, notes_on
from rankrun._testing.worker_job import WorkerSpec

__unittest = __tracebackhide__ = True  # both runners hide this module's frames

_ENTRY = "rankrun._testing.unittest.rank"
_NO_CLASS = SuitePosition(None)
_OWNER = os.getpid()
_pool = WorkerPool()


class Unfinished(AssertionError):
    """A time-out, a deadlock or a job that did not start, none of which counts as an expected failure."""


def run_decorated(
    wrapper: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    counts: Sequence[int],
    keywords: Mapping[str, Any],
) -> None:
    """Runs the method behind a `ranks` decorator, with each count as a subtest if there are several."""
    case = bodies.case_of(args)
    try:
        every = read_settings(counts, keywords)
    except UsageError as error:
        raise _inexcusable(case, placed_in(error, wrapper)) from None
    for settings in every:
        with case.subTest(ranks=settings.n) if case is not None and len(every) > 1 else nullcontext():
            run_method(bodies.body_of(wrapper), args, kwargs, settings)


def run_method(
    body: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: RanksSettings,
    options: Options = Options(),  # noqa: B008
) -> None:
    """Calls `body(*args, **kwargs)` on every rank. A TestCase comes first in `args`.

    Returns if all passed. Raises SkipTest, the leading rank's exception, AssertionError for a crash, or
    Unfinished. Subtests are passed on to the TestCase, and the ranks' output to this process's streams.
    """
    case = bodies.case_of(args)
    try:
        result = _run_on_ranks(body, args, kwargs, settings, options)
    except TooFewGpus as error:
        raise unittest.SkipTest(str(error)) from None
    except (UsageError, StartError, TypeError) as error:
        raise _inexcusable(case, placed_in(error, body)) from None
    for (rank, stream), text in result.output.items():
        print(
            f"--- {STREAMS[stream]} of rank {rank} ---\n{text.rstrip()}", file=getattr(sys, STREAMS[stream])
        )
    if isinstance(result.refusal, CannotRun):
        raise unittest.SkipTest(result.refusal.why)
    for steps in result.steps.subtests():
        assert case is not None
        message, parameters = _report(steps[0]).subtest or (None, {})
        shown = {name: _Shown(text) for name, text in parameters.items()}
        with case.subTest(*([] if message is None else [message]), **shown):
            if steps[0].kind != PASSED:
                _raise(body, steps, result, None)
    if result.accident and result.accident_leads:
        if result.crashed and result.begun:
            raise placed_in(AssertionError(accident_text(result)), body)
        raise _inexcusable(case, placed_in(Unfinished(accident_text(result)), body))
    steps, clean_up = result.steps.body(), result.steps.teardown()
    if steps and (steps[0].kind not in (SKIPPED, EXPECTED) or not clean_up):
        _raise(body, steps, result, accident_text(result) if result.accident else None)
    if clean_up:
        unittest_state.expect_no_failure(case)
        _raise(body, clean_up, result, None)
    if result.deserted:
        raise _inexcusable(case, placed_in(Unfinished(result.deserted), body))


def _run_on_ranks(
    body: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: RanksSettings,
    options: Options,
) -> OrderResult:
    case = bodies.case_of(args)
    payload, preload = case_pickle.pack(body, args, kwargs, options, settings.backend)
    following = None
    # unittest does not tell which test comes next, so the ranks stay until the class or the process is over.
    if settings.reuse == "session":
        following = _NO_CLASS
    elif case is not None and settings.reuse:
        following = SuitePosition(type(case))
        case.addClassCleanup(_dismiss_reused)
    request = RunRequest(
        settings,
        settings.timeout or DEFAULT_TIMEOUT,
        lambda: _worker_spec(preload, options),
        body if case is None else type(case),
        following,
        payload=payload,
        is_expected=lambda report: expecting.is_expected(case, _error(pickle.loads(report))),
    )
    return _pool.run(request)


def _dismiss_reused() -> None:
    # Not the pool's bound method: a class in __main__ is pickled by value, along with its clean-ups.
    _pool.advance(_NO_CLASS)


@atexit.register
def _end_session() -> None:
    """Lets the ranks of `reuse="session"` end by themselves, so that their exit handlers run."""
    try:
        if os.getpid() == _OWNER:  # a forked child has copies of jobs that are not its own
            _pool.advance(None)
    finally:
        _pool.close()


def _worker_spec(preload: PreloadPlan | None, options: Options) -> WorkerSpec:
    preload = for_own_entry(preload, _ENTRY)
    return WorkerSpec(Program.entry(f"{_ENTRY}:run"), preload, options, os.environ, os.getcwd(), capture=True)


def _raise(
    body: Callable[..., Any], steps: list[StepResult], result: OrderResult, afterwards: str | None
) -> NoReturn:
    """Raises what the first step stands for, with the ranks' tracebacks as its cause."""
    lead = _report(steps[0])
    if steps[0].kind == SKIPPED:
        raise unittest.SkipTest(lead.summary)
    if steps[0].kind == EXPECTED and not lead.traceback:
        import pytest

        pytest.xfail(lead.summary)
    failures = [StepFailure(step, _report(step).summary, _report(step).traceback) for step in steps]
    (title, rest), *others = notes_on(failures, result.steps)
    parts = [f"{title}\n{lead.traceback}", rest, *(f"{title}:\n{text}" for title, text in others), afterwards]
    error = _error(lead)
    raise placed_in(error, body, lead.line) from _OnRanks("\n\n".join(part.strip() for part in parts if part))


def _error(report: MethodReport) -> BaseException:
    """Rebuilds a rank's exception, or else makes one that unittest counts in the same way."""
    try:
        error: BaseException = pickle.loads(report.exception)
    except Exception:
        error = (AssertionError if report.is_assertion else RuntimeError)(report.summary)
    return error


def _report(step: StepResult) -> MethodReport:
    report: MethodReport = pickle.loads(step.payload)
    return report


def _inexcusable(case: unittest.TestCase | None, error: BaseException) -> BaseException:
    """Keeps unittest.expectedFailure from taking this error for the expected one."""
    unittest_state.expect_no_failure(case)
    return error


class _OnRanks(Exception):
    """Carries the ranks' own tracebacks, as the cause of the error that is raised here."""


class _Shown(str):
    """A subtest's parameter, which arrives as its repr."""

    def __repr__(self) -> str:
        return str(self)
