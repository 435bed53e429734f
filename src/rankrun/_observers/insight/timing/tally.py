"""Adds up a rank's profiles."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

from rankrun._observers.insight.timing.messages import LOADING, WAITING, Profile, Spent

CHORE = "chore"  # no line has this name, for want of a colon
_K = TypeVar("_K")


class Seconds(dict[_K, float]):
    """A Counter of seconds."""

    def __missing__(self, key: _K) -> float:
        return 0.0

    def add(self, more: Mapping[_K, float]) -> None:
        for key, seconds in more.items():
            self[key] += seconds

    def top(self, count: int) -> "Seconds[_K]":
        return Seconds(sorted(self.items(), key=lambda item: -item[1])[:count])


class Tally:
    """All of its times are seconds of one rank's main thread."""

    def __init__(self) -> None:
        self.seconds = self.waiting = self.loading = 0.0
        self.queued = 0.0  # it had work, and was kept from a core
        self.samples = self.beats = self.step = 0
        self.role: str | None = None
        self._places = Seconds[Spent]()  # without the waiting

    @property
    def first_step(self) -> int | None:
        return max(self.step - self.beats, 0) if self.step else None

    def add(self, profile: Profile) -> None:
        seconds = sum(one.seconds for one in profile.places)
        self.role = profile.role if not self.seconds or self.role == profile.role else None
        self.seconds += seconds
        self.queued += seconds * min(profile.queued, 1) * (1 - profile.spinning)
        self.samples += profile.samples
        self.beats += profile.beats
        self.step = profile.step
        for one in profile.places:
            if one.doing == WAITING:
                self.waiting += one.seconds
            else:
                self._places[_shared(one[:-1])] += one.seconds
                self.loading += one.seconds * (one.doing == LOADING and not one.evaluates)

    def lines(self, *, excuse_occasional: bool = False) -> Seconds[str]:
        """Gives the time at each, but that of an evaluation, or also of occasional work, as that of CHORE."""
        lines = Seconds[str]()
        for at, seconds in self._places.items():
            lines[CHORE if at.evaluates or (at.is_occasional and excuse_occasional) else at.where] += seconds
        return lines

    def details(self) -> Seconds[tuple[str, str, str]]:
        """Gives the time in training by line, what it was doing, and inside what."""
        details = Seconds[tuple[str, str, str]]()
        for at, seconds in self._places.items():
            if not at.evaluates:
                details[at[:3]] += seconds
        return details


@lru_cache(maxsize=512)
def _shared(place: tuple[str, str, str, bool, bool]) -> Spent:
    """Lets thousands of ranks have one object for a place."""
    return Spent(*place, 0.0)
