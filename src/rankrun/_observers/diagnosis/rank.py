"""Answers the agent's and the driver's questions about a rank, on the link's thread.

Pulse       has the rank moved, and if not, does it wait for its peers?     here
Probe       is it truly blocked in gloo, for the proof of a deadlock?       probe.py
AskRecord   what has it done in its groups, on any backend?                 record.py
"""

import sys
import time
from contextlib import suppress

from rankrun._observers.diagnosis import calls, record
from rankrun._observers.diagnosis.messages import (
    SOME_COLLECTIVE,
    Armed,
    AskRecord,
    LastCounts,
    Probe,
    Pulse,
    Record,
)
from rankrun._observers.diagnosis.probe import Prober
from rankrun._observers.diagnosis.shims import flight_recorder, gloo, loader, nccl, python_threads, world
from rankrun._observers.diagnosis.shims.terminate import LastWord
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, tcp_store

_DOUBT_AFTER = 5.0


def serve(link: AgentLink) -> None:
    prober, witness = Prober(link), _Witness(link)
    tcp_store.when_loaded(lambda _: world.on_change(witness.world_changed))
    link.before_done.append(witness.say_farewell)
    link.handlers[Pulse] = lambda *_: link.send(witness.pulse())
    link.handlers[Probe] = lambda probe, _: link.send(prober.probe(probe.round))
    link.handlers[AskRecord] = lambda question, _: witness.answer(question)


class _Witness:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        # The groups with an operation under way at the last pulse, if the main thread stood still then.
        self._behind: set[tuple[str, str, int]] | None = None
        self._batch: object = None
        self._still_since = 0.0
        self._has_pending: bool | None = None
        self._last_word: LastWord | None = None
        self._is_aborting = False
        # Its operations in the groups that it has destroyed, until it makes new ones.
        self._begun_before: dict[str, int] = {}

    def world_changed(self, exists: bool) -> None:
        """Only gloo aborts a rank at a mismatch."""

        def speak() -> None:
            self._is_aborting = True
            self._link.send(record.of_rank(self._link, force=True)._replace(aborting=True))

        self._expect_no_aborts()
        self._begun_before = {} if exists else c10d.operations_begun()
        if exists:
            flight_recorder.forget_earlier()
        if exists and self._link.in_rank and c10d.uses("gloo") and c10d.place_in_world()[1] > 1:
            self._last_word = LastWord(speak)
            self._link.send(Armed(self._last_word.mark))

    def say_farewell(self) -> None:
        self._expect_no_aborts()
        if begun := c10d.operations_begun() or self._begun_before:
            self._link.send(LastCounts(self._link.rank, begun))
        with suppress(Exception):  # another version of torch
            if flight_recorder.counters(nccl.BACKEND):  # its peers will get no error to tell of its end
                self._link.send(record.of_rank(self._link))

    def answer(self, question: AskRecord) -> None:
        made = self._record(question)
        if not self._is_aborting:  # or it could come after the last record, and take its place
            self._link.send(made)

    def _record(self, question: AskRecord) -> Record:
        is_still = self._behind is not None
        made = record.of_rank(self._link, question.round, force=question.force, is_still=is_still)
        made = made._replace(left_after=self._begun_before or None)
        frame = sys._current_frames().get(self._link.main_thread)
        return made._replace(call=calls.communication_in(frame)) if frame else made

    def pulse(self) -> Pulse:
        """A rank whose main thread runs is asked nothing of torch."""
        before, self._behind = self._behind, None
        frame = sys._current_frames().get(self._link.main_thread)
        if not frame or frame.f_code is AgentLink.hear.__code__:  # idle between two tasks
            return Pulse(True)
        earlier, self._batch = self._batch, loader.awaited_batch(frame)
        if python_threads.main_has_advanced() and (not earlier or earlier != self._batch):
            return Pulse(True)
        call = calls.communication_in(frame)
        del frame  # it keeps the program's objects alive
        counters = {
            one: flight_recorder.counters(one) for one in (gloo.BACKEND, nccl.BACKEND) if c10d.uses(one.name)
        }
        self._behind = {
            (one.name, group, completed)
            for one, groups in counters.items()
            for group, (enqueued, completed) in groups.items()
            if enqueued != completed
        }
        if before is None:
            self._still_since, self._has_pending = time.monotonic(), None
        elif before and before.isdisjoint(self._behind):  # each group that it waited for has got further
            self._behind = None
            return Pulse(True)
        if call:
            return Pulse(False, call)
        exact = {nccl.BACKEND: self._has_pending_entries()}
        is_waiting = (
            one.is_waiting(its) if exact.get(one) is None else exact[one] for one, its in counters.items()
        )
        return Pulse(False, SOME_COLLECTIVE * any(is_waiting))

    def _has_pending_entries(self) -> bool | None:
        """Reads NCCL's entries once in a long standstill, since sends and receives can upset its counters.

        Before that it gives None.
        """
        if self._has_pending is None and time.monotonic() > self._still_since + _DOUBT_AFTER:
            self._has_pending = flight_recorder.read(
                nccl.BACKEND,
                lambda groups, _: any(entry["pending"] for its in groups.values() for entry in its),
                stacks=False,
            )
        return self._has_pending

    def _expect_no_aborts(self) -> None:
        last_word, self._last_word = self._last_word, None
        if last_word:
            last_word.withdraw()
