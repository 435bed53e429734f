"""Starts the job of one test, waits for it, and gives a failure its true cause."""

import json
import os
import pickle
import time
import unittest
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._driver.api import Job, Outcome
from rankrun._model.report import JobFailed
from rankrun._testing import measuring
from rankrun._testing.protocol import LinesMeasured
from rankrun._testing.shims.tracebacks import placed_in
from rankrun.compat._torch_testing import rank, starting
from rankrun.compat._torch_testing.processes import CaseProcess, RankProcesses
from rankrun.compat._torch_testing.shims import harness, spawning

__unittest = __tracebackhide__ = True  # both runners hide this module's frames

_LONGER = "If the test needs longer, raise DISTRIBUTED_TESTS_DEFAULT_TIMEOUT."


class CaseJob:
    """The ranks of one test. They start at once, with the variables of this moment."""

    def __init__(self, case: Any) -> None:
        self._case, self._ranks = case, RankProcesses()
        self._call = harness.CaseCall.of(case)
        size = int(case.world_size)
        self.processes = [CaseProcess(self._ranks, number) for number in range(size)]
        # With no GPU, a world_size of their count is 0. torch starts nothing then, and passes the test.
        self._job = self._start(size) if size > 0 else None

    def join(self, fn: Callable[..., Any], judge: Callable[[Any], object]) -> None:
        """Waits for the ranks. Unless one has raised or been stopped, `judge` decides by their exit codes."""
        if not self._job:
            judge(fn)
            return
        ranks, began, measured = self._ranks, time.monotonic(), []
        self._job.limit(harness.time_limit(self._case))
        while event := self._job.next():
            measured += [event.payload] * isinstance(event.body, LinesMeasured)
        outcome = self._job.wait()
        measuring.merge(measured, None)
        text = self._text(outcome, time.monotonic() - began)
        if (
            outcome.report.status not in ("ok", "failed")
            or ranks.stopped
            or harness.ERROR_CODE in self._codes
        ):
            error = JobFailed(outcome.report, text)
            raise placed_in(error, fn) from None
        try:
            judge(fn)
        except unittest.SkipTest as skip:
            reason = ranks.exits[0].reason if 0 in ranks.exits else ""
            raise unittest.SkipTest(reason or str(skip)) from None
        except AssertionError as error:
            raise placed_in(type(error)(f"{error}\n\n{text}".strip()), fn) from None
        if text and not (fn in self._case.skip_return_code_checks or self._codes[0]):
            warnings.warn(f"{self._case.id()} passes only because rank 0 did.\n{text}", stacklevel=1)

    def close(self) -> None:
        """Ends what still runs, and removes the file of its store."""
        if self._job and not self._job.ended:
            self._job.stop()
            self._job.wait()
        if self._ranks.has_file_store:
            with suppress(FileNotFoundError):
                os.remove(self._call.file_name)

    @property
    def _codes(self) -> list[int | None]:
        return [process.exitcode for process in self.processes]

    def _start(self, size: int) -> Job:
        call = self._call
        facts = spawning.describe_parent()
        try:
            payload = pickle.dumps((facts, pickle.dumps(call)))
        except (pickle.PicklingError, AttributeError) as error:
            raise UsageError(
                f"the ranks cannot import {call.owner.__qualname__} ({error}). "
                "Define the class at the top of its module, under its own name."
            ) from None
        scouted = json.dumps([facts, call.owner.__module__], default=str)
        order = rank.RunCase(measuring.wanted())
        return starting.start(size, "serve", scouted, self._ranks.observer, first_message=(order, payload))

    def _text(self, outcome: Outcome, seconds: float) -> str:
        """Returns what went wrong, if anything did. The job itself takes each sys.exit for a success."""
        exits = {
            number: f"skipped the test ({it.reason})" if it.reason else f"exited with code {it.code}"
            for number, it in sorted(self._ranks.exits.items())
        }
        blames = []
        for blame in outcome.blames:
            if blame.cause.kind == "left_early" and (how := exits.get(blame.cause.ranks[0])):
                blame = blame._replace(predicate=blame.predicate.replace("left with status 0", how))
                exits = {number: it for number, it in exits.items() if number not in blame.cause.ranks}
            blames.append(blame)
        is_ok = outcome.report.status == "ok"
        closing = [
            f"Rank {number} {how}."
            for number, how in exits.items()
            if not is_ok or (self._codes[number] and not self._ranks.exits[number].reason)
        ]
        closing += [_LONGER] * (outcome.report.status == "timeout")
        words = "\n".join(closing)
        return words if is_ok else outcome._replace(blames=blames).describe(seconds, words, "the test")
