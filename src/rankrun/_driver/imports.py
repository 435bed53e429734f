"""Adds up what the ranks found loaded and what they imported themselves, for the report's `start`.

It also prints the one line that tells of a large import which the ranks could not share.
"""

from collections.abc import Callable
from functools import reduce
from operator import and_

from rankrun._model.report import WarmStart
from rankrun._wire.messages import Imported

_LARGE = 1.0  # seconds
_MOST_LISTED = 8
_LONGEST_MODULE, _LONGEST_CLAUSE = 80, 300


class ImportTally:
    """Takes the Imported messages of one attempt, in any order."""

    def __init__(self, why_cold: str = "") -> None:
        self._why_cold = why_cold
        # A bit stands for each name, since thousands of ranks report the same hundred.
        self._bits: dict[str, int] = {}
        self._found: dict[int, int] = {}  # by rank
        self._lost: dict[str, Imported] = {}  # by module

    def add(self, news: Imported) -> None:
        if news.why and not news.module:  # from a node whose templates have given up
            self._why_cold = self._why_cold or news.why
        found = self._found.get(news.rank, 0)
        for name in news.found:
            found |= self._bits.get(name) or self._bits.setdefault(name, 1 << len(self._bits))
        self._found[news.rank] = found
        if news.module:
            # A reason is worth more than the largest figure.
            rivals = self._lost.get(news.module, news), news
            self._lost[news.module] = max(rivals, key=lambda one: (bool(one.why), one.seconds))

    def summary(self) -> WarmStart:
        if self._why_cold:
            return WarmStart([], self._why_cold)
        by_all = reduce(and_, self._found.values(), -1)
        lost = sorted(self._lost.values(), key=lambda one: (-one.seconds, one.module))
        parts = [_listed(one) for one in lost[:_MOST_LISTED]]
        if rest := lost[_MOST_LISTED:]:
            parts.append(f"and {len(rest)} more ({sum(one.seconds for one in rest):.1f} s)")
        return WarmStart(sorted(name for name, bit in self._bits.items() if bit & by_all), "; ".join(parts))


class LostImportNote:
    """Tells of the first large import that is lost for good, and then keeps quiet."""

    def __init__(self) -> None:
        self._told = False

    def consider(self, news: Imported, note: Callable[[str], object]) -> None:
        if not self._told and news.module and news.seconds >= _LARGE and news.why and not news.passing:
            self._told = True
            module, why = _line(news.module, _LONGEST_MODULE), _line(news.why, _LONGEST_CLAUSE)
            note(f"each rank imported {module} itself ({news.seconds:.1f} s), since {why}")


# The hundreds of jobs in a test session would all say the same.
NOTE_FOR_TESTS = LostImportNote()


def _listed(lost: Imported) -> str:
    cost = f"{lost.seconds:.{1 if lost.seconds >= 0.1 else 2}f} s" + ", in this run only" * lost.passing
    reason = f": {_line(lost.why, _LONGEST_CLAUSE)}" if lost.why else ""
    return f"{_line(lost.module, _LONGEST_MODULE)} ({cost}){reason}"


def _line(text: str, longest: int) -> str:
    """Makes one line of it. A file's name may hold a line break."""
    text = " ".join(text.splitlines())
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[3 - longest // 2 :]}"
