"""Finds memory that grows step by step. No I/O and no clock.

Healthy memory rises in jumps, or ever more slowly, and falls again. A leak lifts its floor evenly. So this
keeps the least amount in each of a few spans, which double as the job goes on, so that slow leaks show too.
"""

from itertools import pairwise
from typing import NamedTuple

_SPANS = 16  # at most
_RISING = 7  # the last so many must rise, and come after the first
_LEAST_STEPS = 2  # in a span
_EVENNESS = 2.5  # the most by which the growth in a step may differ from its mean, as a factor
_LEAST_BYTES, _LEAST_SHARE = 100e6, 0.1


class Growth(NamedTuple):
    each_step: float  # bytes
    first: int
    last: int
    step: int  # of the first


class Floor:
    """Follows one amount of one rank."""

    __slots__ = ("_heard", "_lows", "_span", "_step")

    def __init__(self) -> None:
        self._lows: list[tuple[int, int]] = []  # bytes, and the step at that time
        self._span, self._heard, self._step = 2, 0, 0

    def hear(self, step: int, amount: int) -> Growth | None:
        """Gives the growth when a span ends, if there is any."""
        if step < self._step + _LEAST_STEPS:
            return None
        if not self._heard:
            self._lows.append((amount, step))
        self._lows[-1], self._step = min(self._lows[-1], (amount, step)), step
        self._heard = (self._heard + 1) % self._span
        if self._heard:
            return None
        found = self._growth()
        if len(self._lows) == _SPANS:
            self._lows, self._span = list(map(min, self._lows[::2], self._lows[1::2])), self._span * 2
        return found

    def _growth(self) -> Growth | None:
        lows = self._lows[1:][-_RISING:]
        if len(lows) < _RISING:
            return None
        (first, begin), (last, end) = lows[0], lows[-1]
        if last - first < max(_LEAST_BYTES, _LEAST_SHARE * first):
            return None
        mean = (last - first) / (end - begin)
        rates = [(after[0] - before[0]) / (after[1] - before[1]) for before, after in pairwise(lows)]
        is_even = all(mean / _EVENNESS < rate < mean * _EVENNESS for rate in rates)
        return Growth(mean, first, last, begin) if is_even and sum(rates[3:]) > 0.7 * sum(rates[:3]) else None
