"""Which ranks can never go on, given what each waits for. No I/O.

All blocked ranks are taken for stuck, and then every rank is cleared that has a wait which might end,
until none is left to clear. A wait cannot end if

- it needs every member of its group, and a stuck member has not begun it or has begun something else; or
- every rank that could end it is stuck, no bytes are under way, and the ranks are seen to disagree.

The second rule is for operations such as broadcast, which may end although a member never comes.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from rankrun._observers.diagnosis.messages import Probed, Wait

_NEED_EVERYONE = ("barrier", "all_reduce", "all_gather")
# These share no messages in gloo, so two of them can never pass for one another.
_DISTINCT = (*_NEED_EVERYONE, "broadcast")
_OPPOSITE = {"send": "recv", "recv": "send"}
_UNNUMBERED = ("send", "recv", "wait", "new_group")

Key = tuple[object, ...]


class Proof(NamedTuple):
    stuck: dict[int, Wait]  # each with the wait that best explains it
    awaited: set[int]  # ranks without which some stuck rank cannot go on
    leavers: list[int]  # those of them that have finished
    witnesses: set[int]  # all on whose reports the proof rests


class _Need(NamedTuple):
    """What keeps one operation from ending."""

    blockers: set[int]  # any one of these does, as long as it is stuck
    circle: Collection[int]  # so do all of these together; empty if they do not
    astray: set[int]  # the members of the circle that have not begun it alike


def prove(reports: Mapping[int, Probed], finished: Collection[int]) -> Proof | None:
    """Finds the stuck ranks, in time linear in their operations. The reports must have held at one moment."""
    blocked = {
        rank: one.waits
        for rank, one in reports.items()
        if one.waits and not one.doubt and rank not in finished
    }
    still = {*blocked, *finished}
    scene = _Scene(reports, blocked, still)
    needs: dict[Key, _Need] = {}
    waiters: dict[Key, list[int]] = defaultdict(list)
    for rank, waits in blocked.items():
        for wait in waits:
            key = _key(rank, wait)
            waiters[key].append(rank)
            if key not in needs:
                needs[key] = scene.need(rank, wait)
    _clear(still, needs, waiters)
    stuck = {rank: waits[0] for rank, waits in blocked.items() if rank in still}
    if not stuck:
        return None
    awaited, witnesses = set(), set(stuck)
    for key, need in needs.items():
        if any(rank in stuck for rank in waiters[key]):
            awaited |= need.blockers or need.astray
            witnesses |= need.blockers or set(need.circle)
    return Proof(stuck, awaited, sorted(awaited.intersection(finished)), witnesses)


def with_doubts(reports: Mapping[int, Probed], finished: Collection[int]) -> dict[int, Probed]:
    """Adds the doubts that no rank can have by itself.

    A rank that is still connected to a finished one will get an error when that ends, and may catch it.
    Once it is not, nothing of that rank's can be under way to it either.
    """
    gone = set(finished)
    places = {one.circle.place for one in reports.values() if one.circle}

    @functools.cache
    def split(runs: tuple[tuple[int, ...], ...]) -> tuple[int, int]:
        """How many of a group's members have not finished, and how many have."""
        everyone = [rank for run in runs for rank in range(*run)]
        left = len(gone.intersection(everyone))
        return len(everyone) - left, left

    def needs_the_gone(wait: Wait) -> bool:
        if wait.operation in _OPPOSITE and wait.peer is not None:
            return wait.peer in gone
        return wait.operation != "new_group" and split(_runs(wait.members))[1] > 0

    def judged(report: Probed) -> Probed:
        if report.rank in gone:
            return report._replace(drained=True)
        if report.doubt or not (circle := report.circle):
            return report
        if len(places) > 1:
            return report._replace(doubt="is not in one default group with all other ranks")
        if gone and any(map(needs_the_gone, report.waits or ())):
            rightful = sum(split(_runs(group))[0] - 1 for group in circle.groups)
            if circle.connections != rightful:
                return report._replace(doubt="may yet lose its connection to a finished rank, and catch that")
        return report

    return {rank: judged(report) for rank, report in reports.items()}


def members(wait: Wait) -> Iterator[int]:
    return chain.from_iterable(range(*run) for run in wait.members)


def is_collective(wait: Wait) -> bool:
    return wait.operation not in _UNNUMBERED


def _group(wait: Wait) -> Key:
    """Ranks that gave new_group different lists have different groups of one name."""
    return wait.group, *_runs(wait.members)


def _runs(ranges: list[list[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, ranges))


def _key(rank: int, wait: Wait) -> Key:
    between_two = wait.operation in _OPPOSITE and wait.peer is not None
    return _group(wait), wait.operation, wait.number, *((rank, wait.peer) if between_two else ())


class _Scene:
    def __init__(
        self, reports: Mapping[int, Probed], blocked: Mapping[int, list[Wait]], still: set[int]
    ) -> None:
        self._reports, self._blocked, self._still = reports, blocked, still
        self._pending: dict[Key, dict[int, dict[int, Wait]]] = defaultdict(dict)  # by group, number and rank
        self._astray: dict[Key, set[int]] = {}
        for rank, waits in blocked.items():
            for wait in filter(is_collective, waits):
                self._pending[_group(wait)].setdefault(wait.number, {})[rank] = wait

    def need(self, rank: int, wait: Wait) -> _Need:
        if wait.operation == "new_group":
            return _Need({other for other in members(wait) if self._lacks_group(other, wait)}, (), set())
        if wait.operation in _OPPOSITE and wait.peer is not None:
            answer = wait._replace(operation=_OPPOSITE[wait.operation], peer=rank)
            met = answer in self._blocked.get(wait.peer, ())
            return _Need(set(), () if met else self._quiet([rank, wait.peer]), {wait.peer})
        everyone = list(members(wait))
        if not is_collective(wait):
            # A request that named a finished rank has failed, so one that has not is likelier for the others.
            waiting = {other for other in everyone if other in self._blocked}
            among = wait.operation == "wait" and len(waiting) > 1
            return _Need(set(), self._quiet(everyone), waiting if among else set(everyone))
        blockers = set()
        if wait.operation in _NEED_EVERYONE:
            alongside = self._pending[_group(wait)][wait.number]
            blockers = {other for other in everyone if self._is_behind(other, wait)}
            blockers |= {
                other for other, its in alongside.items() if wait.operation != its.operation in _DISTINCT
            }
        astray = self._astray_in(_group(wait))
        return _Need(blockers, self._quiet(everyone) if astray else (), astray)

    def _quiet(self, ranks: list[int]) -> Collection[int]:
        drained = all(
            rank in self._still and rank in self._reports and self._reports[rank].drained for rank in ranks
        )
        return ranks if drained else ()

    def _is_behind(self, rank: int, wait: Wait) -> bool:
        entered = self._entered(rank)
        return entered is not None and entered.get(wait.group, wait.number) < wait.number

    def _lacks_group(self, rank: int, wait: Wait) -> bool:
        entered = self._entered(rank)
        joining = any(one[:2] == wait[:2] for one in self._blocked.get(rank, ()))
        return entered is not None and wait.group not in entered and not joining

    def _entered(self, rank: int) -> dict[str, int] | None:
        return self._reports[rank].entered if rank in self._still and rank in self._reports else None

    def _astray_in(self, group: Key) -> set[int]:
        """Finds who is astray at the first pending operation on which the group disagrees."""
        if group not in self._astray:
            self._astray[group] = set()
            for _, alongside in sorted(self._pending[group].items()):
                waits = list(alongside.values())
                behind = {rank for rank in members(waits[0]) if self._is_behind(rank, waits[0])}
                forms = {(wait.operation, wait.shape) for wait in waits}
                roots = {wait.peer for wait in waits} - {None}
                if astray := behind or (set(alongside) if len(forms) > 1 or len(roots) > 1 else set()):
                    self._astray[group] = astray
                    break
        return self._astray[group]


def _clear(still: set[int], needs: dict[Key, _Need], waiters: Mapping[Key, list[int]]) -> None:
    """Takes out of `still`, and out of each need, every rank that may yet go on."""
    concerns: dict[int, list[Key]] = defaultdict(list)
    for key, need in needs.items():
        for rank in {*need.blockers, *need.circle}:
            concerns[rank].append(key)
    open_keys = [key for key, need in needs.items() if not need.blockers and not need.circle]
    while open_keys:
        for rank in still.intersection(waiters[open_keys.pop()]):
            still.remove(rank)
            for key in concerns[rank]:
                need = needs[key]
                if need.blockers or need.circle:
                    need.blockers.discard(rank)
                    needs[key] = need._replace(circle=())
                    if not need.blockers:
                        open_keys.append(key)
