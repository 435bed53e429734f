"""Runs one test in a rank, which first becomes what torch's harness would have spawned."""

import json
import pickle
import socket
import unittest
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from rankrun._model.program import PreloadPlan
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d
from rankrun._testing import measuring
from rankrun._testing.protocol import LinesMeasured
from rankrun._testing.shims import tracebacks
from rankrun._wire.codec import ASIDE, message
from rankrun.compat._torch_testing.shims import harness, spawning

_LINGER = 1.0  # gloo fails a peer that is still connecting, and a spawned process is slow to end


@message(ASIDE)
class RunCase(NamedTuple):
    """Its payload is a pickle of the caller's facts and of the pickled CaseCall."""

    coverage: dict[str, Any] | None


@message(ASIDE)
class CaseExited(NamedTuple):
    """Says that the test has called sys.exit. The rank then ends as one that has passed."""

    code: int
    reason: str  # of a skip


@message(ASIDE)
class FileIsStore(NamedTuple):
    """Asks for the test's file to be removed, which its FileStore cannot do in a quick exit."""


class _PipeToCaller(Connection):
    """Stands for the pipe on which torch's harness sends a traceback, and never has anything to read."""

    def __init__(self, on_close: Callable[[], object]) -> None:
        self._on_close = on_close
        ours, self._theirs = socket.socketpair()
        super().__init__(ours.detach())
        self.sent: object = "the test exited with the code for an error"

    def send(self, obj: object) -> None:
        self.sent = obj

    def close(self) -> None:
        super().close()
        self._theirs.close()
        self._on_close()


def serve(link: AgentLink) -> None:
    """Is the rank's entry function."""
    order, payload = link.hear()
    facts, pickled = pickle.loads(payload)
    link.linger = _LINGER
    meter = measuring.Meter(order.coverage) if order.coverage else None
    try:
        call = _load(facts | {"name": f"process {link.rank}"}, pickled)
        link.leave_to_caller = partial(_leave_to_caller, link, call.file_name)
        if error := _run(link, call):
            tracebacks.drop_unittest_frames(error)
            raise harness.without_its_frames(error)
    finally:
        if meter:
            link.say(LinesMeasured(), meter.stop())


def do_nothing(link: AgentLink) -> None:
    """Is the entry of the job that only gets the template started."""


def rehearse(plan: PreloadPlan, end: Callable[[str], object]) -> None:
    """Does in a scout what `serve` does before the test."""
    if plan.data:
        facts, module = json.loads(plan.data)
        with spawning.inheriting(facts):
            import_module(module)
    end("has begun")


def _load(facts: dict[str, Any], pickled: bytes) -> harness.CaseCall:
    """Imports the main script and the test's module."""
    try:
        with spawning.inheriting(facts):
            call: harness.CaseCall = pickle.loads(pickled)
    except SystemExit as leaving:  # with 0, the test would pass without having run
        raise RuntimeError(
            "the test's script or module exited as a rank imported it. "
            'Put the call that runs the tests below `if __name__ == "__main__":`.'
        ) from leaving
    return call


def _run(link: AgentLink, call: harness.CaseCall) -> BaseException | None:
    """Returns the exception that the harness has turned into an exit code."""
    # The harness closes the pipe after the test, and then destroys the groups.
    pipe = _PipeToCaller(lambda: link.unfreed.extend(c10d.groups().values()))
    try:
        call.run(link.rank, pipe)
    except SystemExit as leaving:
        if not link.in_rank or not isinstance(leaving.code, int | None):
            raise
        code, handled = (leaving.code or 0) & 0xFF, leaving.__context__
        if code == harness.ERROR_CODE:
            return handled or RuntimeError(pipe.sent)
        reason = str(handled) if isinstance(handled, unittest.SkipTest) else ""
        link.say(CaseExited(code, reason or harness.skip_reason(code)))
    return None


def _leave_to_caller(link: AgentLink, tests_file: str, file: str) -> bool:
    if file == tests_file:
        link.say(FileIsStore())
    return file == tests_file
