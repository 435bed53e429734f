"""Many ranks' stacks as a few places, each shown once. No I/O."""

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

from rankrun._model.frame import Companion, Frame
from rankrun._model.stacks import format_frames, installed_part, is_library, is_ours

_MOST_RUNS = 12
_MOST_FRAMES = 30
_MOST_COMPANIONS = 4
HOW_TO_GET_INSIDE = (
    "rankrun is not inside this Python, so it can neither name its exceptions nor prove a deadlock.\n"
    "Run it without --no-python, or keep the $PYTHONPATH that the command gets (Python 3.10+, no -E or -I)."
)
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
    @property
    def companions(self) -> list[Companion] | None: ...


class Place(NamedTuple):
    ranks: list[int]
    state: str  # as in the Stack message
    frames: list[Frame]
    companions: Sequence[
        Companion
    ] = ()  # those of the first of the ranks; the others' are at the same places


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
        rank, state, frames, others = stack.rank, stack.state, stack.frames, stack.companions or ()
        key = state, spot(frames), frozenset(map(_likeness, others))
        places.setdefault(key, Place([], state, frames, others)).ranks.append(rank)
    for place in places.values():
        place.ranks.sort()
    return sorted(
        places.values(), key=lambda place: (len(place.ranks), place.state == "answered", place.ranks)
    )


def spot(frames: list[Frame]) -> object:
    """What two stacks have in common if they are to be shown as one."""
    return tuple(part[:3] for part in _fold(frames) if isinstance(part, Frame) and part.line)


def lingers(stack: RankStack | Place) -> bool:
    """Whether the rank's main thread has come to its end, and only other threads or children keep it."""
    return any(one.tie == "lingers" for one in stack.companions or ())


def describe(place: Place) -> tuple[str, str]:
    """A clause that can follow "rank 2 is", and the stacks as text, which may be empty."""
    groups = _alike(place.companions)
    others = "".join(_companions_text(group, len(place.ranks)) for group in groups[:_MOST_COMPANIONS])
    if left_out := sum(map(len, groups[_MOST_COMPANIONS:])):
        others += f"  [{left_out} more elsewhere]\n"
    tied = _tied(place.companions)
    if lingers(place):
        return f"at the end of the main thread, kept alive by {tied}", others
    state = _STATES.get(place.state, "")
    if place.state == "foreign":
        state = "" if place.frames else state
        in_group = any(installed_part(one.file).startswith("torch/distributed/") for one in place.frames)
        if in_group or (others and not place.frames):
            others += f"{HOW_TO_GET_INSIDE}\n"
    words = [state, tied and f"waiting for {tied}", where(place.frames)]
    return " ".join(filter(None, words)) or "outside its program's code", stack_text(place.frames) + others


def where(frames: list[Frame]) -> str:
    """Names the innermost line that is the user's own, if any is, as in "at train.py:88 in step"."""
    in_python = [frame for frame in frames if frame.line]
    if not in_python:
        return ""
    file, line, function, _ = ([frame for frame in in_python if _is_own(frame)] or in_python)[-1]
    return f"at {os.path.basename(file)}:{line} in {function}"


def stack_text(frames: list[Frame]) -> str:
    return "".join(_text(part) for part in _fold(frames))


def _likeness(one: Companion) -> object:
    return one.kind, one.tie, spot(one.frames), where(one.origin or [])


def _alike(companions: Sequence[Companion]) -> list[list[Companion]]:
    groups: dict[object, list[Companion]] = {}
    for one in companions:
        groups.setdefault(_likeness(one), []).append(one)
    return sorted(groups.values(), key=lambda group: (not group[0].tie, len(group)))


def _tied(companions: Sequence[Companion]) -> str:
    """Names those that the main thread waits for, as in "thread 'uploader' and 2 child processes"."""
    kinds = dict.fromkeys(one.kind for one in companions if one.tie)
    return " and ".join(_name([one for one in companions if one.tie and one.kind == kind]) for kind in kinds)


def _name(group: list[Companion]) -> str:
    kind, name = group[0][:2]
    if len(group) > 1:
        return f"{len(group)} {kind}{'es' if kind.endswith('s') else 's'}"
    return f"{kind} {name!r}" if name else f"a {kind}"


def _companions_text(group: list[Companion], ranks: int) -> str:
    pids = [str(one.pid) for one in group if one.pid and ranks == 1]
    numbers = f" (pid {', '.join(pids[:4])}{', ...' * (len(pids) > 4)})" if pids else ""
    origin = f", started {where(group[0].origin)}," if group[0].origin else ""
    subject = f"{_name(group).removeprefix('a ')}{numbers}{origin} {'are' if len(group) > 1 else 'is'}"
    frames, owner = group[0].frames, "Its" if ranks == 1 else "Each one's"
    if frames and not frames[-1].line:  # it was started on a native function, and has no line of its own
        return f"  {owner} {subject} in {frames[-1].function}\n"
    stack = "".join(f"  {line}\n" for line in stack_text(frames).splitlines())
    return f"  {owner} {subject} {where(frames) or 'running, with no Python stack to show'}\n{stack}"


def _text(part: Frame | str) -> str:
    if isinstance(part, str):
        return f"  [{part}]\n"
    return format_frames([part]) if part.line else f"  {part.function} ({part.file})\n"


def _is_own(frame: Frame) -> bool:
    return not is_library(frame.file)


def _fold(frames: list[Frame]) -> list[Frame | str]:
    """Keeps only the innermost frame of library code, and all native frames, which have no line."""
    python = [frame for frame in frames if frame.line and not is_ours(frame.file)]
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
    return "the standard library"
