"""Gets the ranks' records while a failing attempt still has them, and has its ending reviewed."""

import signal
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from rankrun._base.text import duration
from rankrun._driver.observing import JobView
from rankrun._driver.verdict import Ending
from rankrun._observers.diagnosis.collector import Collector
from rankrun._observers.diagnosis.messages import Record
from rankrun._observers.poll import Poll
from rankrun._wire.loop import Callback
from rankrun._wire.messages import GetStack, Stack

if TYPE_CHECKING:
    from rankrun._observers.diagnosis.stalls import StallWatcher

_RECORD_TIME = 2.0
_SHORT_TIME = 0.25  # where the cause is known, and the records can only add to it
_INTERRUPT_TIME = 0.5
_MOST_RANKS = 256  # beyond these, the records are not worth their bytes where the cause is known


class Inquest:
    def __init__(self, job: JobView, farewells: Mapping[int, dict[str, int]]) -> None:
        self._job = job
        self.collector = Collector(job, farewells)
        self._has_asked = self._is_over = False
        self._stalled_for = 0.0  # when a signal came
        self._seen: dict[int, Stack] = {}
        self._look: Poll | None = None
        self._unsubscribe: Callback = lambda: None

    def hear(self, record: Record) -> None:
        self.collector.hear(record)
        if record.aborting:  # a peer whose own part went well may be about to finish
            self.failed(record.rank)

    def failed(self, rank: int) -> None:
        """Asks a rank before it is released, and its peers while the verdict waits for more causes."""
        ranks = self._job.ranks
        if self._is_over or len(ranks) == 1:
            return
        if self._has_asked or len(ranks) > _MOST_RANKS:
            self.collector.ask_one(rank)
        else:
            self._has_asked = True
            self.collector.ask(force=True)

    def prepare(self, ending: Ending, watcher: "StallWatcher | None", done: Callback) -> None:
        job, collector = self._job, self.collector
        if ending.status == "interrupted":
            self._stalled_for = max(watcher.lasted(), bool(watcher.calls())) if watcher else 0
            wait = partial(collector.wait, _INTERRUPT_TIME, done)
            if self._stalled_for:
                self._unsubscribe = job.subscribe({Stack: lambda seen: self._seen.update({seen.rank: seen})})
                # A stack that comes with a worker's takes longer than a record.
                self._look = Poll(job, GetStack(False), Stack, _INTERRUPT_TIME, lambda _: wait())
                collector.ask(force=True)
            elif ending.exit_code == 128 + signal.SIGINT and len(job.ranks) > 1:
                collector.ask(force=True)
                wait()
            else:  # any other signal may leave a healthy job little time to save
                done()
        elif len(job.ranks) == 1 or ending.status == "error":
            done()
        elif all(cause.kind in ("exception", "exit", "signal") for cause in ending.causes) and not any(
            record.aborting for record in collector.records.values()
        ):
            collector.wait(_SHORT_TIME, done)
        else:  # a rank has aborted or is waiting, and those that came late have more to tell by now
            collector.ask(force=True)
            collector.wait(_RECORD_TIME, done)

    def revise(self, ending: Ending, watcher: "StallWatcher | None") -> Ending:
        self.close()
        if watcher and self._stalled_for and not ending.blames:
            return self._with_places(ending, watcher)
        ranks = self._job.ranks
        records = {
            rank: _at_rest(record) if ranks[rank].finished else record
            for rank, record in self.collector.records.items()
        }
        if not any(record.groups or record.transfers for record in records.values()):
            return ending
        from rankrun._observers.diagnosis.revision import Revision

        entered = {rank: record.left_after for rank, record in records.items() if record.left_after}
        return Revision(records, ranks, {**entered, **self.collector.farewells}).revise(ending)

    def close(self) -> None:
        self._is_over = True
        self.collector.stop_waiting()
        self._unsubscribe()
        if self._look:
            self._look.cancel()

    def _with_places(self, ending: Ending, watcher: "StallWatcher") -> Ending:
        """Says where a job stood that was stalled when the signal came."""
        records = self.collector.records
        mains = {rank: records[rank].main for rank in self.collector.fresh}
        seen = {
            rank: Stack(rank, "answered", main.frames) for rank, main in mains.items() if main
        } | self._seen
        if not (running := [stack for rank, stack in seen.items() if not self._job.ranks[rank].finished]):
            return ending
        standoff = watcher.standoff(running)
        said, is_hopeless = (
            standoff.note(duration(self._stalled_for)),
            standoff.is_closed or standoff.mismatch,
        )
        return ending._replace(remark=said[0].upper() + said[1:], is_hopeless=bool(is_hopeless))


def _at_rest(record: Record) -> Record:
    """What a finished rank has done still counts, but not what it was doing when it was asked."""
    groups = [
        part._replace(collectives=[one._replace(pending=False, overdue=False) for one in part.collectives])
        for part in record.groups or ()
    ]
    return Record(record.rank, record.round, groups, record.sites)
