"""Compares the ranks' records: where they disagree, and who waits for whom. No I/O, and no backend's name.

A group's members make the same collectives in the same order. So one number stands for one operation on all
of them, and a difference there needs no proof that nothing else could still happen.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from rankrun._observers.diagnosis.messages import Collective, GroupRecord, Record, Site, Wait
from rankrun._observers.diagnosis.waits import members

# Any other name is a form whose match among these is not known, such as that of an uneven gather.
_COMPARABLE = (
    *("barrier", "all_reduce", "broadcast", "reduce", "all_gather"),
    *("reduce_scatter", "gather", "scatter", "all_to_all"),
)


class Side(NamedTuple):
    """Ranks that made one collective alike, and from one place."""

    ranks: list[int]
    wait: Wait
    site: Site
    pending: bool


class Divergence(NamedTuple):
    """An earlier collective that passed, though the two sides made it from different places."""

    number: int
    odd: Site
    usual: Site


class Disagreement(NamedTuple):
    sides: list[Side]  # the odd ones first
    odd: list[int]  # the ranks of the minority; none in a tie
    absent: list[int]  # members that have not come that far
    may_give_up: bool  # a rank has a time-out that it may mean to catch
    earlier: list[Divergence]  # those just before it, the oldest first


class _WholeGroup(NamedTuple):
    name: str
    members: list[list[int]]
    parts: dict[int, GroupRecord]  # by rank

    def wait(self, collective: Collective) -> Wait:
        operation, number = collective.operation, collective.number
        return Wait(operation, self.name, self.members, number, collective.root, collective.shape)

    def ranks(self) -> Iterator[int]:
        return (rank for run in self.members for rank in range(*run))


class Comparison:
    def __init__(self, records: Mapping[int, Record], size: int) -> None:
        self.records = records
        self._groups = _groups_of(records, size)

    def mismatch(
        self, suspect: Mapping[int, Collection[int]] = {}, aborted: Collection[int] = ()
    ) -> Disagreement | None:
        """Finds a collective that is pending or has failed, and on which the ranks differ.

        `suspect` has, for each rank that failed, the sites whose last collective may be the one at fault.
        `aborted` has the ranks that a backend aborted.
        """
        for group in self._groups:
            numbers = set()
            for rank, part in group.parts.items():
                numbers |= {one.number for one in part.collectives if one.pending}
                last = {one.site: one.number for one in part.collectives}
                numbers |= {last[site] for site in suspect.get(rank, ()) if site in last}
            for number in sorted(numbers):
                if found := self._mismatch_at(group, number, aborted):
                    return found
                if self._absent(group, number):
                    break  # that explains the trouble, and what followed may be some rank's clean-up
        return None

    def waits(self) -> dict[int, list[Wait]]:
        """Gives what each rank is waiting for, if it waits: its transfers, or each group's first pending."""
        found: dict[int, list[Wait]] = defaultdict(list)
        for rank, record in self.records.items():
            found[rank] += record.transfers or ()
        for group, rank, collective in self._first_pending():
            found[rank].append(group.wait(collective))
        return {rank: its for rank, its in found.items() if its}

    def awaited(self) -> dict[int, frozenset[int]]:
        """Gives, for each rank, those whom it is known to need."""
        found: dict[int, frozenset[int]] = defaultdict(frozenset)
        absent: dict[tuple[int, int], frozenset[int]] = {}
        for group, rank, collective in self._first_pending():
            if (key := (id(group), collective.number)) not in absent:
                absent[key] = frozenset(self._absent(group, collective.number))
            found[rank] = found[rank] | absent[key] if found[rank] else absent[key]
        transfers = [(rank, wait) for rank, one in self.records.items() for wait in one.transfers or ()]
        forming = {(rank, wait.group) for rank, wait in transfers if wait.operation == "new_group"}
        lacking: dict[object, frozenset[int]] = {}
        for rank, wait in transfers:
            if wait.operation == "new_group":
                if (name := (wait.group, *map(tuple, wait.members))) not in lacking:
                    lacking[name] = frozenset(
                        other for other in members(wait) if (other, wait.group) not in forming
                    )
                found[rank] = found[rank] | lacking[name] if found[rank] else lacking[name]
            elif wait.peer is not None:
                found[rank] |= {wait.peer}
        return {rank: its for rank, its in found.items() if its}

    def astray(self) -> tuple[list[int], Wait] | None:
        """Picks, of ranks that wait for one another in different groups, those that have passed one over.

        Some are missing from each collective. A rank that has got through one shows that this came first.
        Failing that, the fewest that are missing are at fault.
        """
        waiting, candidates = {rank for _, rank, _ in self._first_pending()}, {}
        for group, _, collective in self._first_pending():
            if (key := (id(group), collective.number)) not in candidates:
                made = (one for part in group.parts.values() for one in part.collectives)
                is_first = any(one.number == collective.number and not one.pending for one in made)
                candidates[key] = not is_first, self._absent(group, collective.number), group.wait(collective)
        if len(candidates) < 2 or not all(waiting.issuperset(absent) for _, absent, _ in candidates.values()):
            return None
        ranked = sorted((it for it in candidates.values() if it[1]), key=lambda it: (it[0], len(it[1])))
        rivals = [it for it in ranked if (it[0], len(it[1])) == (ranked[0][0], len(ranked[0][1]))]
        return ranked[0][1:] if len(ranked) > 1 and all(it[1] == ranked[0][1] for it in rivals) else None

    def deserted(self, finished: Collection[int]) -> dict[int, list[int]]:
        """Gives the ranks that nothing will ever release, each with the finished ones that never came."""
        found = {}
        absent: dict[tuple[int, int], list[int]] = {}
        for group, rank, collective in self._first_pending():
            if (key := (id(group), collective.number)) not in absent:
                behind = self._absent(group, collective.number)
                absent[key] = [other for other in behind if other in finished and self._knows(other, group)]
            part = group.parts[rank]
            if absent[key] and not (part.raises or part.may_give_up):
                found[rank] = absent[key]
        return found

    def overdue(self) -> set[int]:
        """The ranks on which torch has given up a collective."""
        return {rank for _, rank, collective in self._first_pending() if collective.overdue}

    def site_of(self, rank: int) -> Site | None:
        """Where the rank called the collective that it waits in, or else its last one."""
        record = self.records.get(rank) or Record(rank)
        known = [one for part in record.groups or () for one in part.collectives]
        chosen = [one for one in known if one.pending][:1] or known[-1:]
        return _site(record, chosen[0]) if chosen else None

    def last_calls(self, rank: int) -> list[Side]:
        """Gives, for each of the rank's groups, the collective that it waits in, or else its last one."""
        found = []
        for group in self._groups:
            made = group.parts[rank].collectives if rank in group.parts else []
            for one in [one for one in made if one.pending][:1] or made[-1:]:
                found.append(Side([rank], group.wait(one), _site(self.records[rank], one), one.pending))
        return found

    def _knows(self, rank: int, group: _WholeGroup) -> bool:
        """Whether the rank's record tells how far it has come in the group, which it may have forgotten."""
        backend = next(iter(group.parts.values())).backend
        return rank in group.parts or (rank in self.records and backend in (self.records[rank].whole or ()))

    def _first_pending(self) -> Iterator[tuple[_WholeGroup, int, Collective]]:
        for group in self._groups:
            for rank, part in group.parts.items():
                if first := next((one for one in part.collectives if one.pending), None):
                    yield group, rank, first

    def _absent(self, group: _WholeGroup, number: int) -> list[int]:
        return [rank for rank in group.ranks() if rank not in group.parts or group.parts[rank].begun < number]

    def _mismatch_at(self, group: _WholeGroup, number: int, aborted: Collection[int]) -> Disagreement | None:
        made = {
            rank: one
            for rank, part in sorted(group.parts.items())
            for one in part.collectives
            if one.number == number and one.operation in _COMPARABLE
        }
        forms = _ranks_by(made, lambda one: (one.operation, one.size))
        if len(forms) == 1 and any(rank in made and made[rank].pending for rank in aborted):
            # A rooted one may be uneven only as far as the root has room for each share.
            forms = _ranks_by(made, lambda one: one.operation in ("gather", "scatter") and one.shape)
        through: Counter[object] = Counter()
        if len(forms) == 1:
            forms = _ranks_by(
                {r: one for r, one in made.items() if one.root is not None}, lambda one: one.root
            )
            # A rank that is no longer in the call cannot tell its root. It sides with those at its own line.
            through.update(self._place(rank, one) for rank, one in made.items() if one.root is None)

        def weight(ranks: list[int]) -> int:
            return len(ranks) + sum(through[place] for place in {self._place(r, made[r]) for r in ranks})

        if len(forms) < 2:
            return None
        ordered = sorted(forms, key=lambda ranks: (weight(ranks), ranks))
        is_tie = weight(ordered[-1]) == weight(ordered[-2])
        sides = [
            side for ranks in ordered for side in self._sides(group, {rank: made[rank] for rank in ranks})
        ]
        odd = [] if is_tie else sorted(rank for ranks in ordered[:-1] for rank in ranks)
        earlier = self._divergences(group, number, (sides[0].ranks[0], sides[-1].ranks[0]))
        may_give_up = any(part.may_give_up for part in group.parts.values())
        return Disagreement(sides, odd, self._absent(group, number), may_give_up, earlier)

    def _place(self, rank: int, collective: Collective) -> object:
        return tuple(frame[:2] for frame in _site(self.records[rank], collective).frames)

    def _divergences(self, group: _WholeGroup, number: int, ranks: tuple[int, int]) -> list[Divergence]:
        odd, usual = (
            {one.number: _site(self.records[rank], one) for one in group.parts[rank].collectives}
            for rank in ranks
        )
        found: list[Divergence] = []
        while (number := number - 1) in odd.keys() & usual.keys() and odd[number].frames != usual[
            number
        ].frames:
            found.insert(0, Divergence(number, odd[number], usual[number]))
        return found

    def _sides(self, group: _WholeGroup, alike: dict[int, Collective]) -> list[Side]:
        sides: dict[object, Side] = {}
        for rank, collective in alike.items():
            site = _site(self.records[rank], collective)
            key = collective.shape, self._place(rank, collective)
            side = sides.setdefault(key, Side([], group.wait(collective), site, collective.pending))
            side.ranks.append(rank)
        return sorted(sides.values(), key=lambda side: len(side.ranks))


def _ranks_by(made: dict[int, Collective], form: Callable[[Collective], object]) -> list[list[int]]:
    ranks = defaultdict(list)
    for rank, one in made.items():
        ranks[form(one)].append(rank)
    return list(ranks.values())


def _site(record: Record, collective: Collective) -> Site:
    """Autograd's thread for a GPU has no frames. The main thread is then in the same step, or soon after."""
    site = (record.sites or [])[collective.site]
    stands_in = not site.frames and collective.pending and record.main
    return stands_in._replace(in_backward=site.in_backward) if stands_in else site


def _groups_of(records: Mapping[int, Record], size: int) -> list[_WholeGroup]:
    """Joins the ranks' parts. One whose group is destroyed goes to the group of its name that lists it."""
    groups: dict[tuple[object, ...], _WholeGroup] = {}
    orphans: dict[tuple[str, str], dict[int, GroupRecord]] = defaultdict(dict)
    for rank, record in sorted(records.items()):
        for part in record.groups or ():
            if runs := part.members or [[0, size, 1]] * (part.name == "0"):
                everyone = part.name == "0" or tuple(map(tuple, runs))
                group = groups.setdefault(
                    (part.name, part.backend, everyone), _WholeGroup(part.name, runs, {})
                )
                group.parts[rank] = part
            else:
                orphans[part.name, part.backend][rank] = part
    for (name, backend, _), group in groups.items():
        if lost := orphans.get((str(name), str(backend))):
            group.parts.update({rank: lost[rank] for rank in group.ranks() if rank in lost})
    return list(groups.values())
