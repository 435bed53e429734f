"""Runs the jobs of DistCall and TimedCall, and raises what MONAI's tests expect of a failure."""

import atexit
import functools
import multiprocessing
import os
import unittest
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rankrun._driver.api import Job, JobSpec, Outcome, RankPool
from rankrun._launcher import packing
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._observers.debugger.driver import DEBUGGER
from rankrun._observers.standard import standard_observers
from rankrun._plan.layout import make_plan
from rankrun._plan.options import checked
from rankrun._plan.preloading import for_own_entry
from rankrun._testing.settings import RanksSettings
from rankrun._testing.unittest import bodies, case_pickle, methods
from rankrun.compat._monai import rank
from rankrun.compat._outer import job_variables

__unittest = __tracebackhide__ = True  # both runners hide this module's frames

_FAILED = "Distributed call failed"
_SKIPS = ("SkipTest", "Skipped")  # unittest's and pytest's

_pool = RankPool()  # keeps the imports warm from call to call
atexit.register(_pool.close)

_Body = Callable[..., Any]
_Kwargs = Mapping[str, Any]


def distributed(
    body: _Body, args: Sequence[Any], kwargs: _Kwargs, group: rank.Group, options: Options
) -> None:
    call = functools.partial(rank.in_group, group, bodies.travelling(body, args))
    if options.nnodes:  # each node runs the test, so no one caller hears from all ranks
        outcome = _pool.run(_spec(call, args, kwargs, options, None))
        if outcome.report.status != "ok":
            _skip_if_asked(outcome)
            raise AssertionError(f"{_FAILED}: {outcome.text}") from packing.rebuilt(outcome.exception)
        return
    assert options.n
    try:
        methods.run_method(call, args, kwargs, RanksSettings(options.n, None, float("inf")), options)
    except Exception as error:
        told = error.__cause__  # the ranks' tracebacks
        if told is None and not isinstance(error, AssertionError):
            raise  # a skip, or something that cannot travel
        error.__cause__ = None
        text = f"{type(error).__name__}: {error}\n\n{told}" if told else str(error)
        raise AssertionError(f"{_FAILED}: {text}") from error.with_traceback(None) if told else None


def timed(body: _Body, args: Sequence[Any], kwargs: _Kwargs, limit: float, force_quit: bool) -> Any:
    name = getattr(body, "__qualname__", repr(body))
    results: list[tuple[float, bytes]] = []

    def follow(job: Job) -> None:
        while event := job.next():
            if isinstance(event.body, rank.BodyReturned):
                results.append((event.body.seconds, event.payload))
            elif force_quit:
                job.limit(limit)
            elif not job.ends_within(limit):
                warnings.warn(f"TimedCall: {name} is past its {limit:g} s, and is waited for.", stacklevel=5)

    options = Options(n=1, label=False, leftovers="kill")
    spec = _spec(bodies.travelling(body, args), args, kwargs, options, job_variables())
    # MONAI's tests count on Python's own pdb, which finds no input in the child and raises BdbQuit.
    observers = [observer for observer in spec.observers if observer.rank != DEBUGGER.rank]
    outcome = _pool.run(spec._replace(observers=observers), follow=follow)
    late = f"{name} in {body.__module__} did not finish in {limit:g} s."
    if outcome.report.status == "timeout" and not results:
        raise multiprocessing.TimeoutError(f"{late}\n{outcome.text}")
    if outcome.report.status not in ("ok", "timeout") or not results:
        _skip_if_asked(outcome)
        raised = [cause.traceback for cause in outcome.report.causes if cause.kind == "exception"]
        raise RuntimeError(raised[0] if raised else outcome.text) from packing.rebuilt(outcome.exception)
    seconds, value = results[0]
    if seconds > limit:
        raise multiprocessing.TimeoutError(late)
    return packing.unpack(value)


def _spec(
    body: Any, args: Sequence[Any], kwargs: _Kwargs, options: Options, outer: dict[str, str] | None
) -> JobSpec:
    options = checked(options)
    plan = make_plan(options, os.environ, stay_local=True)
    payload, preload = case_pickle.pack(body, args, kwargs, options, None)
    program = Program.entry(f"{rank.__name__}:serve")
    preload = for_own_entry(preload, rank.__name__)
    return JobSpec(
        program,
        options,
        plan,
        preload,
        standard_observers(),
        first_message=(rank.CallBody(outer), payload),
        must_return=True,
        keep_template=True,
        keep_logs=False,
        is_test=True,
    )


def _skip_if_asked(outcome: Outcome) -> None:
    """Skips if every failed rank did. It goes by the exception's name, as no pickle passes between nodes."""
    told = [cause.message.partition(": ") for cause in outcome.report.causes]
    if told and all(kind in _SKIPS for kind, _, _ in told):
        raise unittest.SkipTest(told[0][2])
