"""A stall in words: who waits for whom, and where those ranks are. No I/O."""

from collections.abc import Iterable, Mapping

from rankrun._driver.evidence import Blame
from rankrun._model import stack_groups
from rankrun._model.stack_groups import Place, name_ranks
from rankrun._observers.diagnosis import explain, mistakes
from rankrun._observers.diagnosis.compare import Comparison
from rankrun._observers.diagnosis.messages import Probed
from rankrun._wire.messages import Stack


class Standoff:
    def __init__(
        self,
        calls: Mapping[int, str],
        seen: Iterable[Stack],
        comparison: Comparison,
        reports: Mapping[int, Probed],
    ) -> None:
        """`calls` has the ranks that have long been in a communication, with its name."""
        everyone = list(seen)
        answered = {one.rank for one in everyone if one.state == "answered"}
        waits = comparison.waits()
        calls = _latecomers(comparison, {calls[rank] for rank in calls.keys() - waits.keys()}) | dict(calls)
        self._calls = calls = {rank: call for rank, call in calls.items() if rank in answered}
        self._comparison, self._reports = comparison, reports
        self._waits = {rank: known[0] for rank, known in waits.items() if rank in calls}
        needs = comparison.awaited()
        self._awaited = set[int]().union(*{needs[rank] for rank in calls if rank in needs}) - calls.keys()
        if not (self._awaited and calls.keys() <= self._waits.keys()):
            self._awaited |= {one.rank for one in everyone} - calls.keys()
        self._waiting = stack_groups.merge(one for one in everyone if one.rank in calls)
        self._elsewhere = stack_groups.merge(one for one in everyone if one.rank in self._awaited)
        self.mismatch = comparison.mismatch()
        self.is_closed = bool(needs.keys() & calls) and not self._awaited  # they wait only for one another

    @property
    def signature(self) -> object:
        """What stays the same in a stall that comes back, such as each epoch's evaluation."""
        return frozenset(stack_groups.where(place.frames) for place in self._waiting or self._elsewhere)

    def blames(self, limit: str, host_of: explain.HostOf) -> list[Blame]:
        blames = [
            explain.blame_for(place.ranks, state, stack_groups.describe(place)[1], "hang", host_of)
            for place, state in self._clauses()
        ]
        blames = explain.astray_first(blames, self._comparison, host_of)
        why = f"{explain.capital(self._summary(limit))} That is the --hang-timeout."
        return explain.with_lines(blames, [why, *self._reasons()]) if blames else []

    def note(self, lasted: str) -> str:
        lines, clauses = [self._summary(lasted)], self._clauses()
        for place, clause in clauses[: explain.MOST_PLACES]:
            lines.append(stack_groups.heading(place.ranks, clause))
            if place in self._elsewhere:
                lines += stack_groups.describe(place)[1].splitlines()
        if len(clauses) > explain.MOST_PLACES:
            lines.append("`rankrun stacks` shows the others.")
        return "\n".join([*lines, *self._errors(), *self._reasons()])

    def _summary(self, lasted: str) -> str:
        if not self._calls:
            return f"no rank has made progress for {lasted}."
        whom = f" for {name_ranks(self._awaited)}" if self._awaited else ""
        verb = "has" if len(self._calls) == 1 else "have"
        return f"{name_ranks(self._calls)} {verb} waited {lasted}{whom}."

    def _errors(self) -> list[str]:
        """An error on its way out is the likely cause, though its clean-up keeps it from being reported."""
        for rank, record in sorted(self._comparison.records.items()):
            if record.handling and record.propagating and not record.handling.symptom:
                return [
                    f"Rank {rank} is cleaning up after an error:",
                    *record.handling.traceback.splitlines(),
                ]
        return []

    def _reasons(self) -> list[str]:
        comparison, lines = self._comparison, list[str]()
        if self.mismatch:
            lines += explain.disagreement(self.mismatch, comparison.records)
        else:
            lines += [
                explain.who_waits(comparison, self._calls),
                mistakes.of_waiting(comparison, self._calls),
            ]
        reports = [] if self._elsewhere else [self._reports.get(rank) for rank in sorted(self._calls)]
        for report in [one for one in reports if one and one.doubt][:1]:
            lines.append(f"This may be a deadlock, but it is not proven: rank {report.rank} {report.doubt}.")
        return list(filter(None, lines))

    def _clauses(self) -> list[tuple[Place, str]]:
        clauses = [(place, stack_groups.describe(place)[0]) for place in self._elsewhere]
        for place in self._waiting:
            known = [self._waits[rank] for rank in place.ranks if rank in self._waits]
            alike = len(known) == len(place.ranks) and len({wait[:2] for wait in known}) == 1
            operation = explain.operation(known) if alike else self._calls[place.ranks[0]]
            where, site = stack_groups.describe(place)[0], self._comparison.site_of(place.ranks[0])
            # On a GPU the program runs ahead of its collectives, and blocks on a later line.
            called = stack_groups.where(site.frames) if alike and site and known[0].number else ""
            if called and not where.startswith(called) and known[0].operation not in ("send", "recv"):
                where += f", having called it {called}"
            clauses.append((place, f"waiting in {operation} {where}"))
        return clauses


def _latecomers(comparison: Comparison, unrecorded: set[str]) -> dict[int, str]:
    """Finds the ranks in these calls, also those that have come too recently to have stalled.

    It is for calls in which no backend shows who is missing, since a call's name does not tell its group.
    """
    return {rank: record.call for rank, record in comparison.records.items() if record.call in unrecorded}
