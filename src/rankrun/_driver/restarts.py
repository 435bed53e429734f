"""Runs a job's attempts, one after another, until one succeeds or no restart is left."""

import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rankrun._driver import wording
from rankrun._driver.attempt import Attempt, AttemptResult
from rankrun._driver.context import JobContext
from rankrun._driver.evidence import Blame, RankState, blames_of
from rankrun._driver.gathering import Gathered, Gatherer, MissingNode
from rankrun._driver.node import Members, Node
from rankrun._driver.signals import USER_SIGNALS
from rankrun._driver.spec import Outcome
from rankrun._driver.verdict import Ending
from rankrun._model.ranks import rank_specs_of
from rankrun._model.report import FORMAT, AttemptReport, Cause, RankReport, Report
from rankrun._wire.messages import Message, Signal

_HOSTS_IN_A_HEADLINE = 4


class RestartLoop:
    """The Runner of a rankrun that has the job's verdict."""

    decides = True

    def __init__(self, context: JobContext, done: Callable[[Outcome], object], gatherer: Gatherer) -> None:
        self._context, self._done, self._gatherer = context, done, gatherer
        self._attempt: Attempt | None = None
        self._earlier: list[AttemptResult] = []
        self._began = 0.0
        self._stopping = False  # whatever becomes of this attempt, it is the last
        self._expired = False
        self._finished = False  # though the other nodes may still be taking their leave

    @property
    def members(self) -> Members | None:
        return self._attempt.members if self._attempt else None

    @property
    def troubled(self) -> bool:
        return not self._attempt or self._attempt.troubled

    def start(self) -> None:
        self._began = self._context.clock.now()
        self._gatherer.gather(self._run, self._short_handed)

    def signal(self, number: int, source: Node | None = None) -> None:
        if self._context.observers.take_signal(number):
            return
        if number not in USER_SIGNALS:
            self.interrupt(number)
        elif self._attempt:
            is_warning = number == signal.SIGUSR1 and self._context.options.submitted
            self._attempt.signals.pass_on(source, Signal(number, only_if_handled=is_warning))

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
            self._unstarted(Ending("timeout", 124, _blames(self._gatherer.cancel())))

    def freeze(self, frozen: bool) -> None:
        if self._attempt:
            self._attempt.signals.freeze(None, frozen)
        self._gatherer.freeze(frozen)

    def report(self, message: Message) -> None:
        self._context.observers.publish(message)

    def conclude(self, status: str, blames: list[Blame]) -> None:
        if self._attempt:
            self._attempt.conclude(status, blames)

    def _run(self, gathered: Gathered) -> None:
        self._attempt = Attempt(self._context, gathered, len(self._earlier), self.signal, self._attempted)
        self._attempt.start()

    def _short_handed(self, missing: list[MissingNode]) -> None:
        self._unstarted(Ending("error", 125, _blames(missing)))

    def _unstarted(self, ending: Ending) -> None:
        ranks = [RankState(rank).report(None) for rank in rank_specs_of(self._gatherer.planned)]
        self._finish(AttemptResult(ending, ranks))

    def _attempted(self, result: AttemptResult) -> None:
        assert self._attempt
        if (
            result.ending.blames
            and result.ending.causes[0].kind == "start"
            and result.ending.status == "error"
        ):
            result = result._replace(ending=_with_all_refusals(result.ending, self._attempt.members))
        context, ending, number = self._context, result.ending, len(self._earlier)
        self._attempt = None
        is_last = self._is_last(ending)
        if context.options.mpi_ranks:  # MPI can be started only once in a task
            context.shipper.after_return(context.agents.close) if is_last else context.agents.close()
        if is_last:
            return self._finish(result)
        context.retire_attempt(number, [rank.rank for rank in result.ranks if rank.log])
        ranks = [
            replace(rank, log=rank.log and context.logs.path(rank.rank, number)) for rank in result.ranks
        ]
        self._earlier.append(AttemptResult(ending, ranks))
        if self._expired:  # as this attempt was failing
            return self._unstarted(Ending("timeout", 124, []))
        closing = f"{result.aftermath} Restart {number + 1} of {context.options.max_restarts} follows."
        seconds = context.clock.now() - self._began
        text = wording.failure_text(ending, ranks, seconds, closing.lstrip(), f"attempt {number + 1}")
        context.console.note(text + "\n")
        report = Report(FORMAT, ending.status, ending.exit_code, ending.causes, ranks, [])
        self._gatherer.announce(report, text, self.start, last=False)

    def _is_last(self, ending: Ending) -> bool:
        return (
            ending.status in ("ok", "interrupted")
            or any(cause.kind == "start" for cause in ending.causes)
            or (self._expired and ending.status == "timeout")
            or self._stopping
            or not self._context.observers.may_restart
            or len(self._earlier) >= self._context.options.max_restarts
        )

    def _finish(self, result: AttemptResult) -> None:
        if self._finished:
            return
        self._finished = True
        ending, text = result.ending, ""
        ending = ending._replace(blames=[_with_all_hosts(blame, result.ranks) for blame in ending.blames])
        attempts = [AttemptReport(one.ending.status, one.ending.causes, one.ranks) for one in self._earlier]
        report = Report(
            FORMAT, ending.status, ending.exit_code, ending.causes, result.ranks, attempts, result.start
        )
        report = replace(report, findings=list(self._context.observers.findings.values()))
        if ending.status != "ok":
            closing = " ".join(filter(None, [result.aftermath, self._history(ending)]))
            text = wording.failure_text(ending, result.ranks, self._context.clock.now(), closing)
        outcome = Outcome(report, text, result.exception, ending.blames)
        self._gatherer.announce(report, text, partial(self._done, outcome), last=True)

    def _history(self, ending: Ending) -> str:
        if not self._earlier:
            return ""
        first, words = self._earlier[0], f"This was attempt {len(self._earlier) + 1}."
        if not first.ending.blames or _gist(ending) == _gist(first.ending):
            return words
        cause = first.ending.causes[0]
        detail = cause.message.partition("\n")[0].partition(":")[2][:200] if cause.kind == "exception" else ""
        said = wording.headline(first.ending.blames[0], first.ranks) + (f":{detail}" if detail else "")
        return f"{words} The first ended differently: {said.rstrip('.')}."


def _gist(ending: Ending) -> list[tuple[str, str, list[int]]]:
    return [(cause.kind, cause.message, cause.ranks) for cause in ending.causes[:1]]


def _with_all_refusals(ending: Ending, members: Members) -> Ending:
    """The first node that cannot start ends the attempt. The others' answers come before they close."""
    states = list(members.ranks.values())
    refusals = [state.failure for state in states if state.failure and state.failure.kind == "start"]
    others = [blame for blame in ending.blames if blame.cause.kind != "start"]
    return ending._replace(blames=[*blames_of(refusals, states), *others])


def _with_all_hosts(blame: Blame, ranks: list[RankReport]) -> Blame:
    """Lists the nodes that cannot start, if they are too many for a headline. Each of them needs mending."""
    cause = blame.cause
    if cause.kind != "start":
        return blame
    hosts = list(dict.fromkeys(ranks[rank].host for rank in cause.ranks if rank < len(ranks)))
    if len(hosts) <= _HOSTS_IN_A_HEADLINE:
        return blame
    import textwrap

    listed = textwrap.fill(
        f"They are {', '.join(hosts)}.", 110, break_long_words=False, break_on_hyphens=False
    )
    return blame._replace(cause=replace(cause, message=f"{cause.message}\n{listed}"))


def _blames(missing: list[MissingNode]) -> list[Blame]:
    """Hosts that are missing for one reason share a cause."""
    groups: dict[str, list[MissingNode]] = {}
    for one in missing:
        groups.setdefault(one.why, []).append(one)
    return [
        Blame(
            Cause([rank for one in group for rank in one.node.ranks], group[0].node.host, why, "", "start"),
            why if group[0].is_predicate else "",
        )
        for why, group in groups.items()
    ]
