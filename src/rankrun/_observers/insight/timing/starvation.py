"""Finds that all ranks spend most of their time in their DataLoaders. No I/O and no clock."""

from collections.abc import Mapping
from typing import NamedTuple

from rankrun._observers.insight.timing.messages import LOADING
from rankrun._observers.insight.timing.tally import Seconds, Tally

_STARVED = 0.5  # of the time, on average
_HUNGRY, _MOST_RANKS = 0.25, 0.9  # of the time, for such a share of the ranks
_LEAST_WAIT = 0.025  # seconds in a step. A model that is quicker than any loader is no fault of the loader
_LEAST_STRETCHES, _LEAST_SECONDS = 5, 5.0
_KEPT_LINES = 20
_PARDONS = 2  # stretches in a row without it, as for an evaluation


class Starved(NamedTuple):
    ranks: list[int]
    where: str
    share: float
    wait: float  # seconds in a step
    step: int | None


class _Famine:
    """Sums over all ranks, since they began to starve."""

    def __init__(self, step: int | None) -> None:
        self.step = step
        self.stretches = self.misses = self.beats = 0
        self.seconds = self.loading = 0.0
        self.lines = Seconds[str]()


class StarvationSearch:
    def __init__(self) -> None:
        self._famine: _Famine | None = None

    def hear(self, stretch: Mapping[int, Tally]) -> Starved | None:
        tallies = {rank: one for rank, one in stretch.items() if one.seconds and one.beats}
        if not tallies:
            return None
        seconds = sum(one.seconds for one in tallies.values())
        beats = sum(one.beats for one in tallies.values())
        loading = {rank: max(one.loading - one.queued, 0) for rank, one in tallies.items()}
        hungry = sum(loading[rank] > _HUNGRY * one.seconds for rank, one in tallies.items())
        total = sum(loading.values())
        if total < max(_STARVED * seconds, _LEAST_WAIT * beats) or hungry < _MOST_RANKS * len(tallies):
            if famine := self._famine:
                famine.misses += 1
                self._famine = famine if famine.misses <= min(_PARDONS, famine.stretches // 2) else None
            return None
        famine = self._famine = self._famine or _Famine(tallies[min(tallies)].first_step)
        famine.stretches, famine.misses = famine.stretches + 1, 0
        famine.seconds += seconds
        famine.loading += total
        famine.beats += beats
        for one in tallies.values():
            for (where, doing, _), its in one.details().items():
                famine.lines[where] += its * (doing == LOADING)
        famine.lines = famine.lines.top(_KEPT_LINES)
        if famine.stretches < _LEAST_STRETCHES or famine.seconds < _LEAST_SECONDS * len(tallies):
            return None
        share, wait = famine.loading / famine.seconds, famine.loading / famine.beats
        return Starved(sorted(tallies), next(iter(famine.lines)), share, wait, famine.step)
