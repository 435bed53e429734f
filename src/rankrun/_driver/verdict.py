"""Decides when an attempt is over and why, from what the ranks and agents report. No I/O and no clock.

A rank that fails keeps its connections open until it is released, so failures that arrive meanwhile are
independent of it. Lost connections and time-outs are symptoms: they are blamed only when, after a wait
and a look at the remaining ranks, nothing else explains them. What happens after Stop is never blamed.
In a job that outlives its ranks, a death counts only once another rank fails, all have ended or time is up.

    phase        begins with                          at its deadline, or once nobody is left to hear from
    RUNNING      the attempt                          DECIDED: ok, or a rank left before it met the others
    SUSPECTING   a symptom                            LOOKING
    LOOKING      that deadline, or the job's time-out DECIDED, from the ranks' stacks
    GATHERING    a cause, in any phase above          DECIDED, with all causes that have come by then
    DECIDED      also a signal, or `conclude`         for good, but a signal undoes an ok that has leftovers
"""

import math
import signal
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from rankrun._driver import evidence
from rankrun._driver.evidence import Blame, Failure, RankState
from rankrun._model.ranks import RankSpec
from rankrun._model.report import Cause
from rankrun._wire import messages as m

_GRACE_AFTER_SUCCESS = 2.0  # for leftovers that are not to be kept
_CULPRIT_TIME = 5.0  # it may be in a slow finally
_JOIN_TIME = 1.0  # news that a peer got through after all may be under way
_MOST_GATHERINGS = 6
_EXIT_CODES = {"timeout": 124, "deadlock": 124, "error": 125, "interrupted": 130}
_INTERRUPTED = {128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)}


VerdictPhase = Enum("VerdictPhase", "RUNNING SUSPECTING LOOKING GATHERING DECIDED")


class Ending(NamedTuple):
    status: str
    exit_code: int
    blames: Sequence[Blame]
    remark: str = ""  # for the report's text, where no cause says it
    is_hopeless: bool = False  # a signal came to ranks that could never have gone on

    @property
    def causes(self) -> list[Cause]:
        return [blame.cause for blame in self.blames]


class Verdict:
    """After each call, send what is in `orders`, and call `tick` at `deadline`."""

    def __init__(
        self,
        rank_specs: Sequence[RankSpec],
        *,
        grace: float = 30.0,
        gather: float = 0.5,  # how long a failure waits for others like it
        look_time: float = 22.0,  # long enough for a silent node to be found lost
        must_return: bool = False,
        outlives_ranks: bool = False,
        keeps_leftovers: bool = False,
    ) -> None:
        self.ranks = [RankState(rank_spec) for rank_spec in rank_specs]
        self.orders: list[m.Message] = []
        self.deadline = math.inf
        self.ending: Ending | None = None
        self.followers: list[int] = []  # ranks whose failure was a consequence
        self.late: list[Failure] = []  # exceptions while the job was being stopped
        self._grace, self._gather, self._look_time, self._must_return = grace, gather, look_time, must_return
        self._outlives_ranks, self._keeps_leftovers = outlives_ranks, keeps_leftovers
        self._outlived: list[Failure] = []  # deaths that have yet to count
        self._open = set(range(len(rank_specs)))  # neither finished nor failed
        self._alive = len(rank_specs)
        self._causes: list[Failure] = []
        self._symptoms: list[Failure] = []
        self._deaths: set[tuple[str, str]] = set()  # causes that peers could notice
        self._finishers: list[int] = []
        self._finished_first = 0  # how many of them came before the first symptom
        self._joining: set[int] = set()
        self._fewest_joins = math.inf  # the fewest meetings at the store that any finisher came to
        self._unseen: set[int] | None = None
        self._gather_until = math.inf
        self._expired = False

    @property
    def phase(self) -> VerdictPhase:
        if self.ending:
            return VerdictPhase.DECIDED
        if self._causes:
            return VerdictPhase.GATHERING
        if self._unseen is not None:
            return VerdictPhase.LOOKING
        return VerdictPhase.SUSPECTING if self._symptoms else VerdictPhase.RUNNING

    @property
    def troubled(self) -> bool:
        return self.phase is not VerdictPhase.RUNNING

    def hear(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Started):
            self.ranks[message.rank].pid, self.ranks[message.rank].started = message.pid, now
        elif isinstance(message, m.Failed):
            self._failed(evidence.reported(message), now)
        elif isinstance(message, m.Done) and message.code == 0:
            self._finished(message.rank, message.returned, now)
        elif isinstance(message, m.Exited):
            self._exited(message, now)
        elif isinstance(message, m.Joining):
            self.ranks[message.rank].joins += message.finished
            self.ranks[message.rank].joining = not message.finished
            (self._joining.discard if message.finished else self._joining.add)(message.rank)
        elif isinstance(message, m.Stack) and self._unseen and message.rank in self._unseen:
            self.ranks[message.rank].seen = message
            self._unseen.remove(message.rank)
        elif not isinstance(message, m.Done):
            return  # it is an observer's
        self._consider(now)

    def lose(self, ranks: Sequence[int], kind: str, why: str, now: float, machine: str = "") -> None:
        """The ranks' node is gone (node_lost) or cannot start them (start)."""
        for rank in ranks:
            if self.ranks[rank].ended is None:
                self.ranks[rank].ended = now
                self._alive -= 1
            self._failed(Failure(rank, kind, 125, why, machine=machine), now)
        self._consider(now)

    def expire(self, now: float) -> None:
        """The job's time is up."""
        self._count_the_outlived(now)
        if not self.troubled and self._alive:
            self._expired = True
            self._look(now)
        elif not self._expired and self._unseen is None:
            self.tick(now, early=True)

    def interrupt(self, number: int, grace: float = 30.0) -> None:
        """A signal to the whole job may have reached its ranks first, and is then no failure of theirs."""
        own = [cause for cause in self._causes if cause.code != 128 + number]
        if own:
            self._blame(own)
        passed = signal.SIGTERM if number == signal.SIGPIPE else number
        stop = m.Stop(passed, grace, passed_on=passed == number)
        if self.ending and self.ending.status == "ok" and self._keeps_leftovers:
            self.ending = None  # they are being waited for, and are now ended
        self._end(Ending("interrupted", 128 + number, []), stop)

    def conclude(self, status: str, blames: list[Blame]) -> None:
        """End the attempt for a reason found elsewhere."""
        self._end(Ending(status, _EXIT_CODES.get(status, 1), blames))

    def kill(self) -> None:
        self.orders.append(m.Stop(signal.SIGKILL, 0))

    def tick(self, now: float, early: bool = False) -> None:
        if self.ending or (now < self.deadline and not early):
            return
        phase = self.phase
        if phase is VerdictPhase.GATHERING:
            self._blame(self._causes)
        elif phase is VerdictPhase.LOOKING:
            self._explain()
        elif phase is VerdictPhase.SUSPECTING:
            self._look(now)
        elif self._is_anyone_waiting_in_vain():
            joins = max(self.ranks[rank].joins for rank in self._joining)
            absent = [rank for rank in self._finishers if self.ranks[rank].joins <= joins]
            self._blame(evidence.left_early(absent, "", "the others waited for it to join the group"))

    def _is_anyone_waiting_in_vain(self) -> bool:
        """Whether a rank waits at a meeting that a finished one never came to."""
        return bool(self._finishers) and any(self.ranks[r].joins >= self._fewest_joins for r in self._joining)

    def _exited(self, exited: m.Exited, now: float) -> None:
        rank = self.ranks[exited.rank]
        if rank.ended is not None:
            return
        rank.exited, rank.ended = exited, now
        self._alive -= 1
        if exited.code == 0:
            return self._finished(exited.rank, False, now)
        if rank.finished and not self.ending:  # its exit work was cut short, so something may be lost
            rank.finished = False
            self._finishers.remove(exited.rank)
            self._open.add(exited.rank)
        if self._outlives_ranks and not self.troubled:
            return self._outlived.append(evidence.of_exit(exited))
        self._failed(evidence.of_exit(exited), now)

    def _count_the_outlived(self, now: float) -> None:
        deaths, self._outlived = self._outlived, []
        for death in deaths:
            self._failed(death, now)

    def _finished(self, rank: int, returned: bool, now: float) -> None:
        if rank not in self._open:
            return
        if self._must_return and not returned:
            return self._failed(evidence.left_early([rank], "", "the function had not returned")[0], now)
        self._close(rank)
        self.ranks[rank].finished = True
        self._finishers.append(rank)
        self._fewest_joins = min(self._fewest_joins, self.ranks[rank].joins)
        if not self._open and not self.troubled:
            self.orders.append(m.Release(None))

    def _failed(self, failure: Failure, now: float) -> None:
        self._count_the_outlived(now)
        if failure.rank not in self._open:
            return
        self._close(failure.rank)
        self.ranks[failure.rank].failure = failure
        name = (failure.kind, failure.message)
        if self.ending:
            if failure.symptom:
                self.followers.append(failure.rank)
            elif failure.kind == "exception" and failure.code == 1:
                self.late.append(failure)
        elif failure.symptom and len(self.ranks) > 1:
            if not self.troubled:
                self.deadline, self._finished_first = now + _CULPRIT_TIME, len(self._finishers)
            self._symptoms.append(failure)
            self.followers.append(failure.rank)
            if not self._causes:
                self.orders.append(m.Release(failure.rank))  # so that those who wait for it find out too
        elif self._deaths and name not in self._deaths and evidence.may_be_a_consequence(failure):
            self.followers.append(failure.rank)
        else:
            if not failure.held and not evidence.is_a_broken_connection(failure):
                self._died(name)
            self._causes.append(failure)
            self._gather_until = min(self._gather_until, now + _MOST_GATHERINGS * self._gather)
            self.deadline = min(now + (0 if failure.kind == "start" else self._gather), self._gather_until)

    def _died(self, name: tuple[str, str]) -> None:
        """A process loses its sockets before its end is known, so its peers' news may have come first."""
        if not self._deaths:
            self.followers += [one.rank for one in self._causes if evidence.is_a_broken_connection(one)]
            self._causes = [one for one in self._causes if not evidence.is_a_broken_connection(one)]
        self._deaths.add(name)

    def _close(self, rank: int) -> None:
        self._open.remove(rank)
        self._joining.discard(rank)
        if self._unseen:
            self._unseen.discard(rank)

    def _consider(self, now: float) -> None:
        if self.ending:
            return
        if not self._alive:
            self._count_the_outlived(now)
        if self._causes:
            # A scheduler signals one process after another, and this one's turn may be yet to come.
            if not (self._open or all(cause.code in _INTERRUPTED for cause in self._causes)):
                self._blame(self._causes)
        elif self._unseen == set() or (self._symptoms and not self._open):
            self._explain()
        elif not self._alive:
            grace = min(_GRACE_AFTER_SUCCESS, self._grace)
            self._end(Ending("ok", 0, []), m.Stop(signal.SIGTERM, grace, succeeded=True))
        elif not self.troubled:
            self.deadline = (
                min(self.deadline, now + _JOIN_TIME) if self._is_anyone_waiting_in_vain() else math.inf
            )

    def _look(self, now: float) -> None:
        self._unseen = {rank for rank in self._open if self.ranks[rank].pid is not None}
        self.deadline = now + self._look_time
        self.orders.append(m.GetStack(force=True))
        self._consider(now)

    def _explain(self) -> None:
        still = [self.ranks[rank] for rank in sorted(self._open)]
        seen = [
            rank.seen or m.Stack(rank.rank_spec.rank, "silent", []) for rank in still if rank.pid is not None
        ]
        if self._expired:
            late = "had not started yet"
            unstarted = [
                Failure(r.rank_spec.rank, "start", 124, late, predicates=(late, late))
                for r in still
                if not r.pid
            ]
            # While others run, a finished rank may only be staying for them.
            exiting = [] if still else [rank for rank in self._finishers if self.ranks[rank].ended is None]
            slow = [evidence.stuck(rank, "still in its exit handlers") for rank in exiting]
            blames = evidence.blames_of(unstarted + evidence.hanging(seen) + slow, self.ranks)
            return self.conclude("timeout", blames)
        seen += [m.Stack(rank.rank_spec.rank, "starting", []) for rank in still if rank.pid is None]
        candidates = self._finishers[: self._finished_first], self._finishers
        first, at_all = (evidence.needed_by(self._symptoms, ranks) for ranks in candidates)
        self._blame(evidence.explain(self._symptoms, first or at_all, seen))

    def _blame(self, failures: list[Failure]) -> None:
        status = "error" if failures[0].kind in ("start", "node_lost") else "failed"
        self._end(Ending(status, failures[0].code, evidence.blames_of(failures, self.ranks)))

    def _end(self, ending: Ending, stop: m.Stop | None = None) -> None:
        if not self.ending:
            self.ending, self.deadline = ending, math.inf
            self.orders.append(stop or m.Stop(signal.SIGTERM, self._grace))
