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
from rankrun._model.program import Program
from rankrun._plan.warmth import FOR_A_GROUP
from rankrun._testing import expecting
from rankrun._testing.pool import TooFewGpus, WorkerPool, WorkerSpec
from rankrun._testing.results import EXPECTED, PASSED, SKIPPED, TEARDOWN_TIME, OrderResult, Step
from rankrun._testing.settings import DEFAULT_TIMEOUT, Settings, read_settings
from rankrun._testing.shims import unittest_state
from rankrun._testing.shims.tracebacks import placed_in
from rankrun._testing.unittest import bodies, case_pickle
from rankrun._testing.unittest.rank import MethodResult
from rankrun._testing.wording import StepFailure, accident_text, notes_on
from rankrun._testing.worker_job import WorkerJob

__unittest = __tracebackhide__ = True  # both runners hide this module's frames

_ENTRY = "rankrun._testing.unittest.rank"
_pool = WorkerPool()
_kept: dict[tuple[type, Settings], WorkerJob] = {}
atexit.register(_pool.close)


class Unfinished(AssertionError):
    """A time-out, a deadlock or a job that did not start, none of which counts as an expected failure."""


def run_decorated(
    wrapper: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    counts: Sequence[int],
    keywords: Mapping[str, Any],
) -> None:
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
    settings: Settings,
    options: Options = Options(),  # noqa: B008
) -> None:
    """Call `body(*args, **kwargs)` on every rank. A TestCase comes first in `args`.

    Returns if all passed. Raises SkipTest, the leading rank's exception, AssertionError for a crash, or
    Unfinished. Subtests are passed on to the TestCase, and the ranks' output to this process's streams.
    """
    case = bodies.case_of(args)
    try:
        order_result = _play(body, args, kwargs, settings, options)
    except TooFewGpus as error:
        raise unittest.SkipTest(str(error)) from None
    except (UsageError, StartError, TypeError) as error:
        raise _inexcusable(case, placed_in(error, body)) from None
    for (rank, stream), text in order_result.output.items():
        print(
            f"--- {STREAMS[stream]} of rank {rank} ---\n{text.rstrip()}", file=getattr(sys, STREAMS[stream])
        )
    if order_result.refusal:
        raise unittest.SkipTest(order_result.refusal[1])
    for steps in order_result.results.subtests():
        assert case is not None
        message, parameters = _result(steps[0]).subtest or (None, {})
        shown = {name: _Shown(text) for name, text in parameters.items()}
        with case.subTest(*([] if message is None else [message]), **shown):
            if steps[0].kind != PASSED:
                _raise(body, steps, order_result, None)
    if order_result.accident and order_result.accident_leads:
        if order_result.crashed and order_result.begun:
            raise placed_in(AssertionError(accident_text(order_result)), body)
        raise _inexcusable(case, placed_in(Unfinished(accident_text(order_result)), body))
    steps, clean_up = order_result.results.body(), order_result.results.teardown()
    if steps and (steps[0].kind not in (SKIPPED, EXPECTED) or not clean_up):
        _raise(body, steps, order_result, accident_text(order_result) if order_result.accident else None)
    if clean_up:
        unittest_state.expect_no_failure(case)
        _raise(body, clean_up, order_result, None)
    if order_result.deserted:
        raise _inexcusable(case, placed_in(Unfinished(order_result.deserted), body))


def _play(
    body: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: Settings,
    options: Options,
) -> OrderResult:
    case = bodies.case_of(args)
    payload, warmth = case_pickle.pack(body, args, kwargs, options, settings.backend)
    key = type(case), settings._replace(timeout=None)
    workers = kept = _kept.pop(key, None)
    if workers is None or not workers.is_waiting():
        program = Program.entry(f"{_ENTRY}:run")
        if warmth.steps:
            steps = [_ENTRY, *warmth.steps, *FOR_A_GROUP * ("torch.distributed" in warmth.steps)]
            warmth = warmth._replace(steps=list(dict.fromkeys(steps)))
        workers = _pool.start(
            settings, WorkerSpec(program, warmth, options, os.environ, os.getcwd(), True), _dismiss
        )
    stays = settings.reuse and case is not None
    order_result = workers.run(
        {},
        payload,
        settings.timeout or DEFAULT_TIMEOUT,
        last=not stays,
        is_expected=lambda result: expecting.is_expected(case, _error(pickle.loads(result))),
    )
    if kept and order_result.never_began:
        return _play(body, args, kwargs, settings, options)
    if case is not None and stays and workers.in_step(order_result):
        _kept[key] = workers
        case.addClassCleanup(_dismiss)
    else:
        workers.stop()
    return order_result


def _dismiss() -> None:
    while _kept:
        workers = _kept.popitem()[1]
        if workers.is_waiting():
            workers.run({}, b"", TEARDOWN_TIME, last=True)


def _raise(
    body: Callable[..., Any], steps: list[Step], order_result: OrderResult, afterwards: str | None
) -> NoReturn:
    lead = _result(steps[0])
    if steps[0].kind == SKIPPED:
        raise unittest.SkipTest(lead.summary)
    if steps[0].kind == EXPECTED and not lead.traceback:
        import pytest

        pytest.xfail(lead.summary)
    failures = [StepFailure(step, _result(step).summary, _result(step).traceback) for step in steps]
    (title, rest), *others = notes_on(failures, order_result.results)
    parts = [f"{title}\n{lead.traceback}", rest, *(f"{title}:\n{text}" for title, text in others), afterwards]
    error = _error(lead)
    raise placed_in(error, body, lead.line) from _OnRanks("\n\n".join(part.strip() for part in parts if part))


def _error(result: MethodResult) -> BaseException:
    try:
        error: BaseException = pickle.loads(result.exception)
    except Exception:
        error = (AssertionError if result.is_assertion else RuntimeError)(result.summary)
    return error


def _result(step: Step) -> MethodResult:
    result: MethodResult = pickle.loads(step.payload)
    return result


def _inexcusable(case: unittest.TestCase | None, error: BaseException) -> BaseException:
    """Keeps unittest.expectedFailure from taking this error for the expected one."""
    unittest_state.expect_no_failure(case)
    return error


class _OnRanks(Exception):
    """The ranks' own tracebacks."""


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)
