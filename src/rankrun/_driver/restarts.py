"""A job's attempts, one after another until one succeeds or no restart is left."""

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from rankrun._driver import wording
from rankrun._driver.attempt import Attempt, Result
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link
from rankrun._driver.muster import Gatherer, Members, MissingNode, Muster
from rankrun._driver.spec import Outcome
from rankrun._driver.verdict import Ending
from rankrun._model.ranks import rank_specs_of
from rankrun._model.report import FORMAT, AttemptReport, Cause, RankReport, Report
from rankrun._wire.messages import Signal

if TYPE_CHECKING:
    from rankrun._driver.join.lobby import Lobby


class RestartLoop:
    def __init__(
        self, context: JobContext, done: Callable[[Outcome], object], lobby: "Lobby | None" = None
    ) -> None:
        self._context, self._done, self._lobby = context, done, lobby
        self._gatherer: Gatherer = lobby or Muster(context)
        self._attempt: Attempt | None = None
        self._earlier: list[AttemptReport] = []
        self._began = 0.0
        self._stopping = False  # whatever becomes of this attempt, it is the last
        self._expired = False
        self._finished = False  # though the other nodes may still be taking their leave
        self._warned = False  # before the program had asked whether it is preempted
        self._told: list[tuple[object, bytes]] = []

    def start(self) -> None:
        self._began = self._context.clock.now()
        self._gatherer.gather(self._run, self._short_handed)

    def signal(self, number: int, source: Link | None = None) -> None:
        if self._attempt and self._attempt.warn(number):
            return
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            return self.interrupt(number)
        is_warning = number == signal.SIGUSR1 and self._context.options.submitted
        self._warned |= is_warning
        if self._attempt and not self._attempt.passing.is_echo(source, number):
            self._attempt.warned_early = self._warned
            self._attempt.send(Signal(number, only_if_handled=is_warning))

    def interrupt(self, number: int, grace: float | None = None) -> None:
        self._stopping = True
        if self._attempt:
            self._attempt.interrupt(number, grace)
        else:
            self._gatherer.cancel()
            self._unstarted(Ending("interrupted", 128 + number, []))

    def kill(self) -> None:
        self._stopping = True
        if self._attempt:
            self._attempt.kill()
        else:
            self.interrupt(signal.SIGINT)

    def expire(self) -> None:
        self._expired = True
        if self._attempt:
            self._attempt.expire()
        else:
            self._unstarted(Ending("timeout", 124, _causes(self._gatherer.cancel())))

    def freeze(self, frozen: bool) -> None:
        if self._attempt:
            self._attempt.passing.freeze(None, frozen)
        for link in self._lobby.links if self._lobby else ():
            (link.suspend if frozen else link.resume)()

    def tell(self, data: object, payload: bytes) -> None:
        if self._attempt:
            self._attempt.stage.tell(data, payload)
        else:
            self._told.append((data, payload))

    def sync(self, done: Callable[[], object]) -> None:
        if self._attempt:
            self._attempt.stage.sync(done)
        else:
            done()

    def _run(self, crew: Members) -> None:
        self._attempt = Attempt(self._context, crew, len(self._earlier), self._attempted)
        self._attempt.on_signal, self._attempt.warned_early = self.signal, self._warned
        while self._told:
            self._attempt.stage.tell(*self._told.pop(0))
        self._attempt.start()

    def _short_handed(self, absent: list[MissingNode]) -> None:
        self._unstarted(Ending("error", 125, _causes(absent)))

    def _unstarted(self, ending: Ending) -> None:
        rank_specs = rank_specs_of(self._context.plan.nodes) if not self._lobby else []
        ranks = [
            RankReport(rank_spec.rank, rank_spec.local_rank, rank_spec.host, None, None, None, None, None)
            for rank_spec in rank_specs
        ]
        self._finish(Result(ending, ranks, "", b""))

    def _attempted(self, result: Result) -> None:
        context, ending, number = self._context, result.ending, len(self._earlier)
        self._stopping |= bool(self._attempt and self._attempt.preempted)
        self._attempt = None
        if context.options.mpi_ranks:
            context.agents.close()  # MPI can be started only once in a task
        hopeless = ending.status in ("ok", "interrupted") or any(
            cause.kind == "start" for cause in ending.causes
        )
        hopeless |= self._expired and ending.status == "timeout"
        if hopeless or self._stopping or number >= context.options.max_restarts:
            return self._finish(result)
        context.console.end_attempt()
        context.logs.retire(number, [rank.rank for rank in result.ranks if rank.log])
        ranks = [
            replace(rank, log=rank.log and context.logs.path(rank.rank, number)) for rank in result.ranks
        ]
        self._earlier.append(AttemptReport(ending.status, ending.causes, ranks))
        if self._expired:  # as this attempt was failing
            return self._unstarted(Ending("timeout", 124, []))
        closing = (
            f"{result.aftermath} Restart {number + 1} of {context.options.max_restarts} follows.".lstrip()
        )
        seconds = context.clock.now() - self._began
        text = wording.failure_text(ending, ranks, seconds, closing, f"attempt {number + 1}")
        context.console.note(text + "\n")
        if self._lobby:
            self._lobby.announce(Report(FORMAT, *ending, ranks, []), text, last=False)
        self.start()

    def _finish(self, result: Result) -> None:
        if self._finished:
            return
        self._finished = True
        ending, text = result.ending, ""
        report = Report(FORMAT, *ending, result.ranks, self._earlier)
        if ending.status != "ok":
            closing = " ".join(filter(None, [result.aftermath, self._history(ending)]))
            text = wording.failure_text(ending, result.ranks, self._context.clock.now(), closing)
        if self._lobby:
            self._lobby.announce(report, text, last=True)
            self._lobby.close(lambda: self._done(Outcome(report, text, result.exception)))
        else:
            self._done(Outcome(report, text, result.exception))

    def _history(self, ending: Ending) -> str:
        if not self._earlier:
            return ""
        first, words = self._earlier[0], f"This was attempt {len(self._earlier) + 1}."
        if not first.causes or [_gist(cause) for cause in ending.causes[:1]] == [_gist(first.causes[0])]:
            return words
        cause = first.causes[0]
        detail = cause.message.partition("\n")[0].partition(":")[2][:200] if cause.kind == "exception" else ""
        said = wording.headline(cause, first.ranks) + (f":{detail}" if detail else "")
        return f"{words} The first ended differently: {said.rstrip('.')}."


def _gist(cause: Cause) -> tuple[str, str, list[int]]:
    return cause.kind, cause.message, cause.ranks


def _causes(absent: list[MissingNode]) -> list[Cause]:
    """Hosts that are missing for one reason share a cause."""
    groups: dict[str, list[MissingNode]] = {}
    for absence in absent:
        groups.setdefault(absence.why, []).append(absence)
    return [
        Cause([rank for node, _ in group for rank in node.ranks], group[0].node.host, why, "", "start")
        for why, group in groups.items()
    ]
