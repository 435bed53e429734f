"""Asks the ranks for their records, and keeps the newest of each, also of a rank that has since gone."""

from collections.abc import Callable, Mapping

from rankrun._driver.observing import JobView
from rankrun._observers.diagnosis.messages import AskRecord, Record
from rankrun._wire.loop import Timer
from rankrun._wire.messages import Exited


class Collector:
    def __init__(self, job: JobView, farewells: Mapping[int, dict[str, int]]) -> None:
        """`farewells` has, for each rank that has finished, how many operations it began in each group."""
        self._job, self.farewells = job, farewells
        self.records: dict[int, Record] = {}
        self.fresh: set[int] = set()  # the ranks that have answered the last question
        self._round = 0
        self._missing: set[int] = set()
        self._heard_at = 0.0
        self._done: Callable[[], object] | None = None
        self._timer: Timer | None = None

    def ask(self, *, force: bool) -> None:
        """Asks all ranks, and stops waiting for the answers to an earlier question."""
        self.stop_waiting()
        self._round += 1
        self._heard_at, self.fresh = self._job.loop.now(), set()
        self._missing = {rank for rank, state in self._job.ranks.items() if state.pid and state.ended is None}
        self._job.send(AskRecord(self._round, force))

    def ask_one(self, rank: int) -> None:
        self._job.send(AskRecord(self._round or -1, True, rank))

    def wait(self, seconds: float, done: Callable[[], object]) -> None:
        """Calls back when all have answered, or none has for this long."""
        self._done = done
        self._check(seconds)

    def stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._done = None

    def _check(self, seconds: float) -> None:
        left = self._heard_at + seconds - self._job.loop.now()
        if self._missing and left > 0:
            self._timer = self._job.loop.later(left, lambda: self._check(seconds))
        elif done := self._done:
            self.stop_waiting()
            done()

    def hear(self, message: Record | Exited) -> None:
        if isinstance(message, Record):
            # A rank's last record stays so, and one that is on its way out may no longer tell all.
            known, state = self.records.get(message.rank), self._job.ranks.get(message.rank)
            is_last = known and not known.round and state and state.finished
            is_leaving = known and (known.aborting or self._job.troubled)
            # Only the error's frames tell the root of the call in which it has failed.
            loses_error = known and known.handling and not message.handling and state and state.failure
            if not (is_last or loses_error or (is_leaving and not message.groups)):
                self.records[message.rank] = message
            if message.round != self._round and message.round:
                return
            self.fresh.add(message.rank)
        if message.rank in self._missing:
            self._missing.remove(message.rank)
            self._heard_at = self._job.loop.now()
            if not self._missing:
                self._check(0)
