"""Finds the ranks that others wait for, and the line that takes the extra time. No I/O and no clock.

Ranks that train together all take as long for a step, so the slow one is that which waits least. It is
compared only with ranks of its own role, over the same stretch of a few steps, by shares of that stretch.

A rank becomes a suspect when it is behind, and stays one while its lag outweighs an allowance for the time
since. So one that comes and goes adds up too. It is named once chance cannot explain the lag, even without
its two worst stretches, which is all that a single long pause can touch. Time in which the kernel kept it
from a core is not held against it, since on a busy machine that befalls each rank in turn.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankrun._observers.insight.timing.tally import CHORE, Seconds, Tally

_ALLOWANCE = 0.03  # of the time
_KEPT_STRETCHES, _LEAST_STRETCHES = 60, 5
_SAMPLES_IN_A_BEAT = 4  # more tell no more, since healthy steps differ among themselves
_LEAST_SPREAD = 0.05  # of a single sample's variance
_CERTAINTY = 4.0  # standard deviations, for a single rank and a single look
_DOUBT = 2.5  # so many fewer
_LEAST_SHARE, _LEAST_SECONDS = 0.04, 1.0
_SLOWER_AT_A_LINE, _SLOWER_THROUGHOUT = 0.1, 0.25  # than the others' own work
_KEPT_LINES = 6


class _Lag(NamedTuple):
    """How a rank compared with the mean of its peers in a stretch. The floats are seconds, but `spread`."""

    lag: float
    seconds: float
    lead: float  # as the lag, but with its waits for a core: what the others really waited for it
    work: float  # the others' own
    waited: float  # by the others, for anything
    lines: dict[str, float]  # by how much it outstayed them at each
    samples: int  # that count
    spread: float  # the variance of one


class Straggler(NamedTuple):
    ranks: list[int]
    waiters: list[int]
    where: str  # empty if it is slow throughout
    doing: str
    inside: str
    waited: float  # the share of the time that the others waited
    lost: float  # seconds
    seconds: float  # since it fell behind
    step: int | None  # at that time
    is_steady: bool


class _Suspect:
    def __init__(self, step: int | None) -> None:
        self.step = step
        self.lags: deque[_Lag] = deque(maxlen=_KEPT_STRETCHES)
        self.balance = self.seconds = self.lost = self.waited = 0.0
        self.details = Seconds[tuple[str, str, str]]()

    def add(self, lag: _Lag, tally: Tally) -> None:
        self.lags.append(lag)
        self.seconds += lag.seconds
        self.lost += lag.lead
        self.waited += lag.waited
        self.details.add({key: its for key, its in tally.details().items() if key[0] in lag.lines})
        self.details = self.details.top(4 * _KEPT_LINES)

    def judge(self) -> tuple[float, str]:
        """Gives the certainty that it holds the others up, and the line if there is one."""
        if len(self.lags) < _LEAST_STRETCHES:
            return 0, ""
        usual = sorted(self.lags, key=lambda one: one.lag)[:-2]
        lag, seconds, lead, work = map(math.fsum, zip(*(one[:4] for one in usual), strict=True))
        chores = max(sum(one.lines[CHORE] for one in usual), 0)
        lines, rate = Seconds[str](), sum(one.samples for one in usual) / seconds
        for one in usual:  # a close look counts for more
            weight = one.samples / one.seconds / rate
            lines.add({line: its * weight for line, its in one.lines.items() if line != CHORE})
        lag, lead = lag - chores * _unqueued(usual), lead - chores
        if lag < max(_LEAST_SHARE * seconds, _LEAST_SECONDS) or lead < lag / 2:
            return 0, ""
        where = max(filter(None, lines), key=lines.__getitem__, default="")
        if not where or lines[where] < lag / 2:
            where = ""
        if lag < work * (_SLOWER_AT_A_LINE if where else _SLOWER_THROUGHOUT):
            return 0, ""
        return _certainty(usual), where


class StragglerSearch:
    def __init__(self) -> None:
        self._suspects: dict[int, _Suspect] = {}
        self._looks = 0

    def hear(self, stretch: Mapping[int, Tally]) -> list[Straggler]:
        """Takes the next stretch, and gives all that are stragglers now."""
        roles: dict[str, dict[int, Tally]] = {}
        for rank, tally in stretch.items():
            if tally.role is not None and tally.beats and tally.samples and tally.seconds:
                roles.setdefault(tally.role, {})[rank] = tally
        self._looks += len(stretch)
        found = []
        for peers in roles.values():
            if len(peers) > 1:
                self._compare(peers)
                found += self._name(peers)
        return found

    def doubted(self) -> set[int]:
        """Gives the ranks that more samples might soon convict."""
        least = self._enough() - _DOUBT
        return {rank for rank, one in self._suspects.items() if _certainty(one.lags) > least}

    def _enough(self) -> float:
        """Among many ranks and many looks, one is bound to be unlucky."""
        return math.sqrt(_CERTAINTY**2 + 2 * math.log(max(self._looks / 20, 1)))

    def _compare(self, peers: dict[int, Tally]) -> None:
        count = len(peers) - 1
        waiting = sum(one.waiting / one.seconds for one in peers.values())
        queued = sum(one.queued / one.seconds for one in peers.values())
        all_lines, usual_lines = Seconds[str](), Seconds[str]()
        for one in peers.values():
            all_lines.add({line: its / one.seconds for line, its in one.lines().items()})
            usual_lines.add(
                {line: its / one.seconds for line, its in one.lines(excuse_occasional=True).items()}
            )
        for rank, one in peers.items():
            seconds = one.seconds
            theirs, waits = (waiting - one.waiting / seconds) / count, one.waiting / seconds
            their_queued = (queued - one.queued / seconds) / count
            lag = theirs - waits + their_queued - one.queued / seconds
            suspect = self._suspects.pop(rank, None)
            balance = (suspect.balance if suspect else 0) + (lag - _ALLOWANCE) * seconds
            if balance <= 0:
                continue
            suspect = self._suspects[rank] = suspect or _Suspect(one.first_step)
            # So that one which has recovered is cleared before the stretches that accuse it are forgotten.
            suspect.balance = min(balance, _ALLOWANCE * seconds * _KEPT_STRETCHES)
            spread = max(waits * (1 - waits) + theirs * (1 - theirs) / count, _LEAST_SPREAD)
            samples = min(one.samples, _SAMPLES_IN_A_BEAT * one.beats)
            # Programs have rank 0 save and log for all, in some steps.
            own, lines = one.lines(excuse_occasional=not rank), all_lines if rank else usual_lines
            near = {CHORE, *own.top(_KEPT_LINES), *(line for line, _, _ in suspect.details)}
            outstayed = {line: own[line] - (lines[line] * seconds - own[line]) / count for line in near}
            lead, work, waited = (
                its * seconds for its in (theirs - waits, 1 - theirs - their_queued, theirs)
            )
            suspect.add(_Lag(lag * seconds, seconds, lead, work, waited, outstayed, samples, spread), one)

    def _name(self, peers: dict[int, Tally]) -> list[Straggler]:
        verdicts = {rank: self._suspects[rank].judge() for rank in peers if rank in self._suspects}
        enough = self._enough()
        slow = {rank for rank, (certainty, _) in verdicts.items() if certainty > enough * 0.7}
        if 2 * len(slow) > len(peers):  # it is the others that have less to do
            return []
        waiters = [rank for rank in peers if rank not in slow]
        by_line: dict[str, list[int]] = {}
        for rank in sorted(slow):
            by_line.setdefault(verdicts[rank][1], []).append(rank)
        found = []
        for where, ranks in by_line.items():
            worst = max(ranks, key=lambda rank: verdicts[rank][0])
            if verdicts[worst][0] > enough:
                found.append(_described(self._suspects[worst], ranks, waiters, where, len(peers)))
        return found


def _certainty(lags: Sequence[_Lag]) -> float:
    """Gives the standard deviations by which they are above nothing, without the chores."""
    share = _unqueued(lags)
    behind = sum(one.samples * (one.lag - share * max(one.lines[CHORE], 0)) / one.seconds for one in lags)
    return behind / math.sqrt(sum(one.samples * one.spread for one in lags))


def _unqueued(lags: Sequence[_Lag]) -> float:
    """Gives the share of a lead that is lag. Time at a line includes the waits for a core, as a lead does."""
    lag, lead = sum(one.lag for one in lags), sum(one.lead for one in lags)
    return lag / lead if 0 < lag < lead else 1


def _described(suspect: _Suspect, ranks: list[int], waiters: list[int], where: str, peers: int) -> Straggler:
    details = Seconds({key: its for key, its in suspect.details.items() if key[0] == where})
    doings = Seconds[str]()
    for (_, doing, _), its in details.items():
        doings[doing] += its
    [((_, _, inside), most)] = details.top(1).items() or [(("", "", ""), 0.0)]
    # The mean of its peers had the other slow ranks in it, which wait no more than it does.
    lost = suspect.lost * (peers - 1) / len(waiters)
    waited = suspect.waited + lost - suspect.lost
    shares = sorted(one.lead / one.seconds for one in suspect.lags)
    return Straggler(
        ranks,
        waiters,
        where,
        max(doings, key=doings.__getitem__, default=""),
        inside if 2 * most > sum(details.values()) else "",
        min(waited / suspect.seconds, 1),
        min(lost, suspect.seconds),
        suspect.seconds,
        suspect.step,
        is_steady=shares[len(shares) // 3] > shares[-1] / 3 - 0.15,
    )
