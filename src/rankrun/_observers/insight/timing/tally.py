"""Adds up a rank's profiles."""

import sys
from collections.abc import Mapping
from typing import TypeVar

from rankrun._observers.insight.timing.messages import LOADING, WAITING, Profile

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
        self.lines = Seconds[str]()  # without the waiting. Evaluation is all under CHORE
        self.usual_lines = Seconds[str]()  # in these, so are long steps
        self.details = Seconds[tuple[str, str, str]]()  # by line, what it was doing, and inside what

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
        for where, doing, inside, evaluates, is_long, its in profile.places:
            if doing == WAITING:
                self.waiting += its
                continue
            where, doing = sys.intern(where), sys.intern(doing)  # thousands of ranks have the same
            self.lines[CHORE if evaluates else where] += its
            self.usual_lines[CHORE if evaluates or is_long else where] += its
            if not evaluates:
                self.details[where, doing, inside] += its
                self.loading += its * (doing == LOADING)
