"""Deadlocks and stalls in words. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rankrun._driver.evidence import Blame, left_early, was_or_were
from rankrun._model import stack_groups
from rankrun._model.report import Cause
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.diagnosis import waits
from rankrun._observers.diagnosis.messages import Probed, Wait
from rankrun._wire.messages import Stack

_MOST_PLACES = 6
HostOf = Callable[[int], str]


def blames_of_proof(proof: waits.Proof, reports: Mapping[int, Probed], host_of: HostOf) -> list[Blame]:
    """Makes a cause for each operation and place, the odd ranks first, or one for ranks that left."""
    blocked = _blocked(proof, reports)
    if not proof.leavers:
        return [_blame(ranks, state, stack, "deadlock", host_of) for ranks, state, stack in blocked]
    ranks = proof.leavers
    [left] = left_early(ranks[:1], _with_stacks(blocked))
    cause = Cause(ranks, host_of(ranks[0]), left.message, left.traceback, left.kind)
    return [Blame(cause, left.predicates[len(ranks) > 1])]


def deadlock_note(proof: waits.Proof, reports: Mapping[int, Probed]) -> str:
    blocked = _blocked(proof, reports)[:_MOST_PLACES]
    if proof.leavers:
        lines = [f"{name_ranks(proof.leavers)} finished too early.", *_with_stacks(blocked).splitlines()]
    else:
        lines = ["the job is deadlocked.", *(stack_groups.heading(one.ranks, one.state) for one in blocked)]
    return "\n".join([*lines, "It is left running, because of --on-deadlock warn."])


class _Blocked(NamedTuple):
    ranks: list[int]
    state: str  # such as "blocked in barrier at train.py:8"
    stack: str


def _blocked(proof: waits.Proof, reports: Mapping[int, Probed]) -> list[_Blocked]:
    groups: dict[object, list[int]] = defaultdict(list)
    for rank, wait in sorted(proof.stuck.items()):
        form = (wait.number, wait.peer, wait.shape) if waits.is_collective(wait) else ()
        where = stack_groups.where(reports[rank].frames or [])
        groups[wait.operation, wait.group, form, where].append(rank)
    found = []
    for ranks in sorted(groups.values(), key=lambda one: (proof.awaited.isdisjoint(one), len(one), one)):
        frames = reports[ranks[0]].frames or []
        words = f"{_operation([proof.stuck[rank] for rank in ranks])} {stack_groups.where(frames)}".rstrip()
        found.append(_Blocked(ranks, f"blocked in {words}", stack_groups.stack_text(frames)))
    return found


def _with_stacks(blocked: list[_Blocked]) -> str:
    shown = blocked[:_MOST_PLACES]
    return "".join(f"{stack_groups.heading(ranks, state)}:\n{stack}" for ranks, state, stack in shown)


def _blame(ranks: list[int], state: str, stack: str, kind: str, host_of: HostOf) -> Blame:
    said = was_or_were(state)
    return Blame(Cause(ranks, host_of(ranks[0]), said[0], stack, kind), said[len(ranks) > 1])


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


class Stall:
    """Who waits for whom, and where those ranks are."""

    def __init__(
        self, calls: Mapping[int, str], seen: Iterable[Stack], reports: Mapping[int, Probed]
    ) -> None:
        """`calls` has the ranks that have long been in a communication, with its name."""
        self._calls, self._reports = calls, reports
        everyone = list(seen)
        self._waits = {rank: known[0] for rank in calls if rank in reports and (known := reports[rank].waits)}
        self._awaited = self._absent(self._waits) if calls.keys() <= self._waits.keys() else set()
        if not self._awaited:
            self._awaited = {one.rank for one in everyone} - calls.keys()
        self._waiting = stack_groups.merge(one for one in everyone if one.rank in calls)
        others = [one for one in everyone if one.rank not in calls]
        self._elsewhere = stack_groups.merge(one for one in others if one.rank in self._awaited)

    @property
    def signature(self) -> object:
        """What stays the same in a stall that comes back, such as each epoch's evaluation."""
        return frozenset(stack_groups.where(place.frames) for place in self._waiting or self._elsewhere)

    def blames(self, limit: str, host_of: HostOf) -> list[Blame]:
        blames: list[Blame] = []
        for place, state in self._clauses():
            if not blames:
                why = f"{_capital(self._summary(limit))} That is the --hang-timeout."
                state = "\n".join([state, why, *self._doubts()])
            blames.append(_blame(place.ranks, state, stack_groups.describe(place)[1], "hang", host_of))
        return blames

    def note(self, lasted: str) -> str:
        lines, clauses = [self._summary(lasted)], self._clauses()
        for place, clause in clauses[:_MOST_PLACES]:
            lines.append(stack_groups.heading(place.ranks, clause))
            if place in self._elsewhere:
                lines += stack_groups.describe(place)[1].splitlines()
        if len(clauses) > _MOST_PLACES:
            lines.append("`rankrun stacks` shows the others.")
        return "\n".join(lines + self._doubts())

    def _summary(self, lasted: str) -> str:
        if not self._calls:
            return f"no rank has made progress for {lasted}."
        whom = f" for {name_ranks(self._awaited)}" if self._awaited else ""
        return (
            f"{name_ranks(self._calls)} {'has' if len(self._calls) == 1 else 'have'} waited {lasted}{whom}."
        )

    def _doubts(self) -> list[str]:
        reports = (
            [] if self._elsewhere else [self._reports[rank] for rank in self._calls if rank in self._reports]
        )
        doubts = sorted((one.rank, one.doubt) for one in reports if one.doubt)
        return [
            f"This may be a deadlock, but it is not proven: rank {rank} {why}." for rank, why in doubts[:1]
        ]

    def _absent(self, known: Mapping[int, Wait]) -> set[int]:
        distinct = {(*wait[:2], *wait[3:5]): (rank, wait) for rank, wait in known.items()}
        awaited = {
            other for rank, wait in distinct.values() for other in waits.absent(rank, wait, self._reports)
        }
        return awaited - self._calls.keys()

    def _clauses(self) -> list[tuple[stack_groups.Place, str]]:
        clauses = [(place, stack_groups.describe(place)[0]) for place in self._elsewhere]
        for place in self._waiting:
            known = [self._waits[rank] for rank in place.ranks if rank in self._waits]
            alike = len(known) == len(place.ranks) and len({wait[:2] for wait in known}) == 1
            operation = _operation(known) if alike else self._calls[place.ranks[0]]
            clauses.append((place, f"waiting in {operation} {stack_groups.describe(place)[0]}"))
        return clauses


def _operation(alike: list[Wait]) -> str:
    """Words an operation, as in "all_reduce of float[8] (collective 3 of the default group)"."""
    wait = alike[0]
    members = name_ranks(waits.members(wait))
    group = "the default group" if wait.group == "0" else f"group {wait.group} of {members}"
    peers = [one.peer for one in alike if one.peer is not None]
    if wait.operation == "wait":
        return "wait() on a send or receive"
    if wait.operation == "new_group":
        return f"new_group (forming {group})"
    towards = "from" if wait.operation in ("recv", "broadcast", "scatter") else "to"
    words = [wait.operation, f"of {wait.shape}" * bool(wait.shape)]
    words.append(f"{towards} {name_ranks(peers)}" if peers else "from any rank" * (wait.operation == "recv"))
    if waits.is_collective(wait):
        words.append(f"(collective {wait.number} of {group})")
    else:
        words.append(f"(tag {wait.number}, on {group})" if wait.number else f"(on {group})")
    return " ".join(filter(None, words))
