"""Many ranks' stacks as a few places, each shown once. No I/O."""

import os
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple, Protocol

from rankrun._model.frame import Frame
from rankrun._model.stacks import format_frames, installed_part, is_library, is_ours

_MOST_RUNS = 12
_MOST_FRAMES = 30
_STATES = {
    "stopped": "stopped by a signal",
    "busy": "holding the GIL",
    "silent": "silent",
    "starting": "still starting",
    "finished": "finished",
    "failed": "finished with an error",
    "exited": "gone",
    "foreign": "running a program that has no Python stack",
}


class RankStack(Protocol):
    """Where one rank is, as the Stack message tells."""

    @property
    def rank(self) -> int: ...
    @property
    def state(self) -> str: ...
    @property
    def frames(self) -> list[Frame]: ...


class Place(NamedTuple):
    ranks: list[int]
    state: str  # as in the Stack message
    frames: list[Frame]


def rank_set(ranks: Iterable[int]) -> str:
    """Writes ranks as in 0-6,8-63. A very long list loses its middle, and gives its count."""
    ordered = sorted(set(ranks))
    runs = []
    for _, numbered in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *others = (rank for _, rank in numbered)
        runs.append(f"{first}-{others[-1]}" if others else str(first))
    if len(runs) <= _MOST_RUNS:
        return ",".join(runs)
    return f"{','.join(runs[: _MOST_RUNS - 2])},...,{runs[-1]} ({len(ordered)} ranks)"


def name_ranks(ranks: Iterable[int]) -> str:
    """Writes "rank 2" or "ranks 0-1,3"."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {rank_set(distinct)}"


def heading(ranks: list[int], clause: str) -> str:
    return f"{name_ranks(ranks).capitalize()} {'is' if len(ranks) == 1 else 'are'} {clause}"


def merge(stacks: Iterable[RankStack]) -> list[Place]:
    """Groups ranks by place, the minority first. Folded and native frames make no difference."""
    places: dict[object, Place] = {}
    for stack in stacks:
        rank, state, frames = stack.rank, stack.state, stack.frames
        key = state, tuple(part[:3] for part in _fold(frames) if isinstance(part, Frame) and part.line)
        places.setdefault(key, Place([], state, frames)).ranks.append(rank)
    for place in places.values():
        place.ranks.sort()
    return sorted(
        places.values(), key=lambda place: (len(place.ranks), place.state == "answered", place.ranks)
    )


def describe(place: Place) -> tuple[str, str]:
    """A clause that can follow "rank 2 is", and the stack as text, which may be empty."""
    words = [_STATES.get(place.state, ""), where(place.frames)]
    return " ".join(filter(None, words)) or "outside its program's code", stack_text(place.frames)


def where(frames: list[Frame]) -> str:
    """Names the innermost line that is the user's own, if any is, as in "at train.py:88 in step"."""
    in_python = [frame for frame in frames if frame.line]
    if not in_python:
        return ""
    file, line, function, _ = ([frame for frame in in_python if _is_own(frame)] or in_python)[-1]
    return f"at {os.path.basename(file)}:{line} in {function}"


def stack_text(frames: list[Frame]) -> str:
    return "".join(_text(part) for part in _fold(frames))


def _text(part: Frame | str) -> str:
    if isinstance(part, str):
        return f"  [{part}]\n"
    return format_frames([part]) if part.line else f"  {part.function} ({part.file})\n"


def _is_own(frame: Frame) -> bool:
    return not is_library(frame.file)


def _fold(frames: list[Frame]) -> list[Frame | str]:
    """Keeps only the innermost frame of library code, and all native frames, which have no line."""
    python = [frame for frame in frames if frame.line]
    parts: list[Frame | str] = list(python)
    # An installed program is all library code, and folding would leave nothing of it.
    if any(map(_is_own, python)):
        parts.clear()
        for own, grouped in groupby(python[:-1], _is_own):
            run = list(grouped)
            parts += run if own else [_summary(run)]
        parts.append(python[-1])
    if len(parts) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        parts[half:-half] = ["more frames"]
    return parts + [frame for frame in frames if not frame.line]


def _summary(run: list[Frame]) -> str:
    names = list(dict.fromkeys(_library(frame.file) for frame in run))
    return f"{len(run)} frame{'s' * (len(run) > 1)} in {', '.join(names[:4])}"


def _library(file: str) -> str:
    if part := installed_part(file):
        return part.partition("/")[0].removesuffix(".py").lstrip("_")
    return "rankrun" if is_ours(file) else "the standard library"
