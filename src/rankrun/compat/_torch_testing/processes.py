"""Gives a test's `self.processes` the face of multiprocessing's, from what the driver hears of each rank."""

import os
import signal
import threading
from contextlib import suppress

from rankrun._driver.api import JobEnded, JobView, Observer, Stopping
from rankrun._wire.codec import decode
from rankrun._wire.messages import Exited, Failed, FromRank, Started
from rankrun.compat._torch_testing.rank import CaseExited, FileIsStore
from rankrun.compat._torch_testing.shims.harness import ERROR_CODE


class RankProcesses:
    """What is known of a job's ranks. The driver's thread writes it."""

    def __init__(self) -> None:
        self.pids: dict[int, int] = {}
        self.codes: dict[int, int] = {}  # as multiprocessing has them
        self.exits: dict[int, CaseExited] = {}
        self.raised: set[int] = set()
        self.stopped: set[int] = set()  # by rankrun, so their codes say nothing
        self.has_file_store = self.is_over = False
        self.news = threading.Condition()
        self.observer = Observer(self._watch)

    def _watch(self, job: JobView) -> None:
        job.subscribe(dict.fromkeys((Started, FromRank, Failed, Exited, Stopping, JobEnded), self._hear))

    def _hear(self, event: object) -> None:
        with self.news:
            match event:
                case FromRank(_, body) if isinstance(decode(body.encode()), FileIsStore):
                    self.has_file_store = True
                case Started(rank, pid):
                    self.pids[rank] = pid
                case FromRank(rank, body) if isinstance(said := decode(body.encode()), CaseExited):
                    self.exits[rank] = said
                case Failed(rank):
                    self.raised.add(rank)
                case Exited(rank) if rank in self.raised:
                    self.codes[rank] = ERROR_CODE
                case Exited(rank, 0) if rank in self.exits:
                    self.codes[rank] = self.exits[rank].code
                case Exited(rank, code, number):
                    self.codes[rank] = -number if number else code or 0
                case Stopping():
                    self.stopped |= self.pids.keys() - self.codes.keys()
                case JobEnded():
                    self.is_over = True
            self.news.notify_all()


class CaseProcess:
    """One rank, with the methods of a multiprocessing.Process that has been started."""

    def __init__(self, ranks: RankProcesses, rank: int) -> None:
        self._ranks, self._rank = ranks, rank
        self.name = f"process {rank}"

    @property
    def pid(self) -> int | None:
        """Waits for the rank to start, which in the first test takes an import of torch."""
        ranks = self._ranks
        with ranks.news:
            ranks.news.wait_for(lambda: self._rank in ranks.pids or ranks.is_over)
            return ranks.pids.get(self._rank)

    @property
    def exitcode(self) -> int | None:
        return self._ranks.codes.get(self._rank, 1 if self._ranks.is_over else None)

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        with self._ranks.news:
            self._ranks.news.wait_for(lambda: not self.is_alive(), timeout)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def close(self) -> None:
        """Does nothing, since it holds nothing."""

    def _send(self, number: int) -> None:
        if (pid := self.pid) and self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(pid, number)
