"""Runs decorated test methods in a rank, and reports their steps.

No test runner exists here: `setUp` and `tearDown` run in the caller. So this stands in for the part of one
that a method can reach, which is `subTest` and `addCleanup`.
"""

import inspect
import pickle
import sys
import traceback
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import CoroutineType
from typing import Any, NamedTuple

from rankrun._rank import failure, pickles
from rankrun._rank.first_error import chain, first_error
from rankrun._rank.link import AgentLink
from rankrun._testing.protocol import CALL, EXPECTED, PASSED, SETUP, SKIPPED, SUBTEST, TEARDOWN, RunTest
from rankrun._testing.shims import tracebacks, unittest_state
from rankrun._testing.unittest import bodies, case_pickle
from rankrun._testing.worker import Worker, kind_of

_Subtest = tuple[str | None, dict[str, str]]  # its message, and its parameters as they are shown


class MethodReport(NamedTuple):
    """How a step ended. It is pickled as the payload of a StepDone."""

    summary: str = ""  # or the reason to skip
    traceback: str = ""
    exception: bytes = b""
    is_assertion: bool = False
    line: int = 0  # of the method itself
    subtest: _Subtest | None = None


def run(link: AgentLink) -> None:
    """Serves as a rank's entry function. A TearDown finds nothing to do, as it holds no fixtures."""
    worker = Worker(link)
    with worker.stoppable():
        while True:
            order, payload = worker.next_order()
            if isinstance(order, RunTest):
                if not worker.join(order):
                    return
                _MethodRun(worker, *case_pickle.unpack(payload)).run()
            worker.end()
            if order.last:
                return


class _MethodRun:
    """One call of a method, with its subtests and clean-ups."""

    def __init__(self, worker: Worker, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._worker, self._body, self._args, self._kwargs = worker, body, args, kwargs
        self._case: Any = bodies.case_of(args)
        self._numbers = count(1)
        self._parameters: dict[str, str] = {}
        if self._case is not None:
            vars(self._case)["subTest"] = self._subtest

    def run(self) -> None:
        self._worker.begin()
        self._worker.report(SETUP, SETUP, PASSED, b"")
        try:
            with self._reporting(CALL):
                _complete(self._body(*self._args, **self._kwargs))
        except KeyboardInterrupt:
            self._worker.disconnect()
            raise
        finally:
            self._worker.cleaning_up = True
            with self._reporting(TEARDOWN):
                self._clean_up()
            self._worker.cleaning_up = False

    def _clean_up(self) -> None:
        """Runs all that the method itself has given to addCleanup, and raises the first error."""
        errors = []
        for cleanup in unittest_state.take_cleanups(self._case) if self._case is not None else ():
            try:
                _complete(cleanup())
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    @contextmanager
    def _subtest(self, msg: object = None, **parameters: object) -> Iterator[None]:
        outer = self._parameters
        self._parameters = outer | {name: repr(value) for name, value in parameters.items()}
        try:
            with self._reporting(SUBTEST, (None if msg is None else str(msg), self._parameters)):
                yield
        finally:
            self._parameters = outer

    @contextmanager
    def _reporting(self, phase: str, subtest: _Subtest | None = None) -> Iterator[None]:
        """Reports how the block ends as a step, in place of raising."""
        kind, report = PASSED, MethodReport()
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if not self._worker.link.in_rank:  # a child that the test forked
                raise
            kind, report = self._judge(error)
        point = f"{phase} {next(self._numbers)}" if subtest else phase
        self._worker.report(phase, point, kind, pickle.dumps(report._replace(subtest=subtest)))

    def _judge(self, error: BaseException) -> tuple[str, MethodReport]:
        pytest = sys.modules.get("pytest")
        if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
            return SKIPPED, MethodReport(str(error))
        if pytest and isinstance(error, pytest.xfail.Exception):
            return EXPECTED, MethodReport(str(error))
        self._worker.tell_if_injected(error)
        for link in chain(error):
            tracebacks.drop_unittest_frames(link)
        described = failure.describe(self._worker.link.rank, error)
        error = first_error(error)
        assertion = getattr(self._case, "failureException", AssertionError)
        is_assertion = isinstance(error, assertion) or bool(
            pytest and isinstance(error, pytest.fail.Exception)
        )
        pickled = pickles.pickle_exception(error) if isinstance(error, Exception) else b""
        code = getattr(inspect.unwrap(self._body), "__code__", None)
        line = next(
            (line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code), 0
        )
        return kind_of(error), MethodReport(
            described.message, described.traceback, pickled, is_assertion, line
        )


def _complete(value: object) -> None:
    """Runs the coroutine that an async method or clean-up has returned."""
    if isinstance(value, CoroutineType):
        import asyncio

        asyncio.run(value)
