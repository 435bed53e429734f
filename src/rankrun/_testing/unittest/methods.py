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
from rankrun._testing.pool import Pool, Recipe, TooFewGpus
from rankrun._testing.round import Round
from rankrun._testing.settings import DEFAULT_TIMEOUT, Settings, read_settings
from rankrun._testing.shims import unittest_state
from rankrun._testing.shims.tracebacks import placed_in
from rankrun._testing.tally import EXPECTED, PASSED, SKIPPED, TEARDOWN_TIME, Step
from rankrun._testing.team import Team
from rankrun._testing.unittest import bodies, case_pickle
from rankrun._testing.unittest.rank import Result
from rankrun._testing.wording import Failure, accident_text, notes_on

__unittest = __tracebackhide__ = True  # both runners hide this module's frames

_ENTRY = "rankrun._testing.unittest.rank"
_pool = Pool()
_kept: dict[tuple[type, Settings], Team] = {}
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
        round_ = _play(body, args, kwargs, settings, options)
    except TooFewGpus as error:
        raise unittest.SkipTest(str(error)) from None
    except (UsageError, StartError, TypeError) as error:
        raise _inexcusable(case, placed_in(error, body)) from None
    for (rank, stream), text in round_.output.items():
        print(
            f"--- {STREAMS[stream]} of rank {rank} ---\n{text.rstrip()}", file=getattr(sys, STREAMS[stream])
        )
    if round_.refusal:
        raise unittest.SkipTest(round_.refusal[1])
    for steps in round_.tally.subtests():
        assert case is not None
        message, parameters = _result(steps[0]).subtest or (None, {})
        shown = {name: _Shown(text) for name, text in parameters.items()}
        with case.subTest(*([] if message is None else [message]), **shown):
            if steps[0].kind != PASSED:
                _raise(body, steps, round_, None)
    if round_.accident and round_.accident_leads:
        if round_.crashed and round_.begun:
            raise placed_in(AssertionError(accident_text(round_)), body)
        raise _inexcusable(case, placed_in(Unfinished(accident_text(round_)), body))
    steps, clean_up = round_.tally.body(), round_.tally.teardown()
    if steps and (steps[0].kind not in (SKIPPED, EXPECTED) or not clean_up):
        _raise(body, steps, round_, accident_text(round_) if round_.accident else None)
    if clean_up:
        unittest_state.expect_no_failure(case)
        _raise(body, clean_up, round_, None)
    if round_.deserted:
        raise _inexcusable(case, placed_in(Unfinished(round_.deserted), body))


def _play(
    body: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: Settings,
    options: Options,
) -> Round:
    case = bodies.case_of(args)
    payload, warmth = case_pickle.pack(body, args, kwargs, options, settings.backend)
    key = type(case), settings._replace(timeout=None)
    team = kept = _kept.pop(key, None)
    if team is None or not team.is_waiting():
        program = Program.entry(f"{_ENTRY}:run")
        if warmth.steps:
            steps = [_ENTRY, *warmth.steps, *FOR_A_GROUP * ("torch.distributed" in warmth.steps)]
            warmth = warmth._replace(steps=list(dict.fromkeys(steps)))
        team = _pool.start(
            settings, Recipe(program, warmth, options, os.environ, os.getcwd(), True), _dismiss
        )
    stays = settings.reuse and case is not None
    round_ = team.run(
        {},
        payload,
        settings.timeout or DEFAULT_TIMEOUT,
        last=not stays,
        is_expected=lambda result: expecting.is_expected(case, _error(pickle.loads(result))),
    )
    if kept and round_.never_began:
        return _play(body, args, kwargs, settings, options)
    if case is not None and stays and team.in_step(round_):
        _kept[key] = team
        case.addClassCleanup(_dismiss)
    else:
        team.stop()
    return round_


def _dismiss() -> None:
    while _kept:
        team = _kept.popitem()[1]
        if team.is_waiting():
            team.run({}, b"", TEARDOWN_TIME, last=True)


def _raise(body: Callable[..., Any], steps: list[Step], round_: Round, afterwards: str | None) -> NoReturn:
    lead = _result(steps[0])
    if steps[0].kind == SKIPPED:
        raise unittest.SkipTest(lead.summary)
    if steps[0].kind == EXPECTED and not lead.traceback:
        import pytest

        pytest.xfail(lead.summary)
    failures = [Failure(step, _result(step).summary, _result(step).traceback) for step in steps]
    (title, rest), *others = notes_on(failures, round_.tally)
    parts = [f"{title}\n{lead.traceback}", rest, *(f"{title}:\n{text}" for title, text in others), afterwards]
    error = _error(lead)
    raise placed_in(error, body, lead.line) from _OnRanks("\n\n".join(part.strip() for part in parts if part))


def _error(result: Result) -> BaseException:
    try:
        error: BaseException = pickle.loads(result.exception)
    except Exception:
        error = (AssertionError if result.is_assertion else RuntimeError)(result.summary)
    return error


def _result(step: Step) -> Result:
    result: Result = pickle.loads(step.payload)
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
