"""Corrects an attempt's ending by the ranks' records. No I/O.

The verdict knows who failed first, which after a mismatch is whoever happened to receive the wrong bytes. So:

    an error that came before the collective, or has nothing to do with it    stays first, or becomes so
    a failure or a hang in a collective on which the ranks differ             gives way to that mismatch
    a hang without one                                                        names first who never came
    ranks that left while still needed                                        are those that never came
"""

import signal
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rankrun._driver import evidence
from rankrun._driver.evidence import Blame, Failure, RankState
from rankrun._driver.verdict import Ending
from rankrun._model import stack_groups
from rankrun._model.report import Cause
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.diagnosis import explain, mistakes
from rankrun._observers.diagnosis.compare import Comparison, Disagreement, Side
from rankrun._observers.diagnosis.messages import Record, Site
from rankrun._observers.diagnosis.shims import ddp
from rankrun._observers.diagnosis.waits import members
from rankrun._wire.messages import Stack

_OWN = ("exception", "exit", "signal")
_WAITS = ("deadlock", "mismatch", "hang", "left_early", "unknown")
_ABORTED = 128 + signal.SIGABRT
_LATER_ERRORS = ("\nDuring handling of the above exception", "\nThe above exception was the direct cause")


class Revision:
    def __init__(
        self,
        records: Mapping[int, Record],
        ranks: Mapping[int, RankState],
        entered: Mapping[int, Mapping[str, int]],
    ) -> None:
        """`entered` has, for ranks that have finished or left their groups, the operations begun in each."""
        self._records, self._ranks, self._entered = records, ranks, entered
        self._failures = {rank: state.failure for rank, state in ranks.items() if state.failure}
        self._comparison = Comparison(records, len(ranks))
        self._overdue = self._comparison.overdue()

    def revise(self, ending: Ending) -> Ending:
        if not ending.blames:  # a signal came before anybody had waited for long
            mismatch = self._comparison.mismatch()
            lines = explain.mismatch_lines(mismatch, self._records) if mismatch else []
            return ending._replace(remark="\n".join(lines), is_hopeless=bool(mismatch))
        if any(cause.kind not in (*_OWN, *_WAITS) for cause in ending.causes):
            return ending
        if models := self._different_models(ending.causes[0]):
            return ending._replace(blames=[*models, ending.blames[0]])
        aborted = [rank for rank, record in self._records.items() if record.aborting]
        mismatch = self._comparison.mismatch({rank: self._suspects(rank) for rank in self._failures}, aborted)
        own = [one for one in ending.blames if one.cause.kind in _OWN and not self._follows(one, mismatch)]
        involved = {rank for side in mismatch.sides for rank in side.ranks} if mismatch else set()
        if len(own) == len(ending.blames) and involved.isdisjoint(own[0].cause.ranks):
            return ending
        kept = set(map(id, own))
        rest = [one for one in ending.blames if id(one) not in kept]
        first = own or self._earlier_errors((mismatch.sides[0] if mismatch else rest[0].cause).ranks)
        if mismatch:  # after an error, it is no mistake to be mended
            hangs = ending.status != "failed"
            rest = explain.blames_of_mismatch(
                mismatch, self._records, self._host_of, hangs=hangs, advises=not first
            )
        elif not first:
            rest = self._explained(rest)
        if ending.status in ("timeout", "interrupted") or (ending.status == "deadlock" and not first):
            return ending._replace(blames=[*first, *rest])
        failure = self._failures.get(own[0].cause.ranks[0]) if own else None
        return Ending("failed", failure.code if failure else 1, [*first, *rest])

    def _different_models(self, first: Cause) -> list[Blame]:
        """DDP's own check fails on all ranks, or on all that differ from the first, be that the odd one."""
        failed = self._records.get(first.ranks[0]) if first.kind == "exception" else None
        if not (failed and failed.wrapping and ddp.CHECK in first.traceback):
            return []
        members = [rank for run in failed.wrapping.members for rank in range(*run)]
        models = {rank: self._records[rank].wrapping for rank in members if rank in self._records}
        ranks = defaultdict(list)
        for rank, model in models.items():
            # One that has got through the check has the model of the group's first.
            if model := model or models.get(members[0]):
                ranks[model.size].append(rank)
        blames = []
        for size, alike in sorted(ranks.items(), key=lambda pair: len(pair[1])):
            frames = (models[alike[0]] or failed.wrapping).frames
            state = f"giving DDP a model of {size} {stack_groups.where(frames)}".rstrip()
            blames.append(explain.blame_for(alike, state, "", "mismatch", self._host_of))
        return explain.with_lines(blames, [mistakes.MODELS_DIFFER]) if len(blames) > 1 else []

    def _suspects(self, rank: int) -> list[int]:
        """The sites that the rank's traceback passes through, and that of its last collective."""
        record, failure = self._records.get(rank) or Record(rank), self._failures[rank]
        found = [index for index, site in enumerate(record.sites or ()) if _is_in(site, failure.traceback)]
        lasts = [part.collectives[-1].site for part in record.groups or () if part.collectives]
        return found if failure.symptom and found else found + lasts

    def _follows(self, blame: Blame, mismatch: Disagreement | None) -> bool:
        """Whether a rank's own failure is only what a collective did to it."""
        rank = blame.cause.ranks[0]
        failure = self._failures.get(rank)
        if not failure or failure.displaced:
            return False
        if rank in self._overdue:  # torch has cut it short, and the program went on with garbage
            return True
        sides = [side for side in mismatch.sides if rank in side.ranks] if mismatch else []
        if failure.kind != "exception":
            return bool(mismatch) and failure.code == _ABORTED and (bool(sides) or rank not in self._records)
        oldest = failure.traceback
        for words in _LATER_ERRORS:
            oldest = oldest.partition(words)[0]
        return any(_is_in(side.site, oldest) for side in sides)

    def _earlier_errors(self, odd: Sequence[int]) -> list[Blame]:
        """Finds the errors that sent ranks into the calls in which they are stuck, or have failed again."""
        errors: list[Failure] = []
        waiting = self._comparison.waits()
        others = (self._records[rank] for rank in self._records.keys() - odd)
        elsewhere = {record.handling.message for record in others if record.handling}
        for rank, record in sorted(self._records.items()):
            failure, handling = self._failures.get(rank), record.handling
            if failure and failure.displaced:
                errors.append(failure)
            elif failure and failure.held and not failure.symptom:
                continue  # the verdict has had it
            elif handling and handling.kind == "exception" and handling.code == 1 and not handling.symptom:
                # One that the program means to get over counts only if it has set this rank apart.
                sets_apart = rank in odd and rank in waiting and handling.message not in elsewhere
                sets_apart &= len(odd) < len(self._ranks)
                if record.propagating or sets_apart:
                    errors.append(evidence.reported(handling))
        return evidence.blames_of(errors, [self._ranks[rank] for rank in sorted(self._ranks)])

    def _explained(self, blames: list[Blame]) -> list[Blame]:
        """Adds who waited for whom, and the likely mistake."""
        comparison, first = self._comparison, blames[0].cause
        if first.kind == "mismatch" or (first.kind == "hang" and "\n" in first.message):
            return blames  # whoever found it has said so
        if first.kind == "left_early":
            return self._why_left(blames)
        if first.kind == "unknown" and (gone := self._gone_from(self._unanswered(first.ranks[0]))):
            detail = evidence.still_communicating(first.ranks[0], first.traceback)
            return self._why_left([self._blame_leavers(gone, detail)])
        waits, needs = comparison.waits(), comparison.awaited()
        lines = [explain.who_waits(comparison, waits), mistakes.of_waiting(comparison, waits)]
        absent = set[int]().union(*set(needs.values())) - waits.keys() - self._failed_waiting()
        if first.kind != "deadlock" and absent:
            blames = self._absent_first(blames, absent)
            waiter = min(rank for rank in needs if not needs[rank].isdisjoint(absent))
            alike = [rank for rank in needs if waits[rank][0] == waits[waiter][0]]
            verb = "was" if len(alike) == 1 else "were"
            said = f"{name_ranks(alike)} {verb} waiting in {explain.operation(waits[waiter][:1])}"
            lines.insert(0, f"{explain.capital(said)}, for {name_ranks(needs[waiter])}.")
        elif first.kind in ("deadlock", "hang"):
            blames = explain.astray_first(blames, comparison, self._host_of)
        elif first.kind in _OWN:  # their collective was cut short, though all had come to it
            blames = self._given_up()
        return explain.with_lines(blames, lines)

    def _why_left(self, blames: list[Blame]) -> list[Blame]:
        left = blames[0].cause
        others = sorted(self._failures.keys() - left.ranks or self._comparison.waits())
        calls = [call for rank in others if (call := self._unanswered(rank))]
        leavers = [rank for rank in left.ranks if not all(self._has_made(rank, call) for call in calls)]
        # Destroying a group closes its connections, so the culprit may finish after a peer that did its part.
        leavers = leavers or self._gone_from(calls[0] if calls else None)
        may_have_come = bool(calls) and not leavers and calls[0].wait.peer is not None
        if len(calls) < len(others) or not leavers:
            leavers = left.ranks
        elif leavers != left.ranks:  # one with a root can succeed on some ranks while another never comes
            blames = [self._blame_leavers(leavers, left.traceback), *blames[1:]]
        if advice := mistakes.unused_parameters(self._records, leavers):
            return explain.with_lines(blames, [advice])
        advice = mistakes.of_leaving(leavers, map(self._comparison.site_of, others))
        size = len(list(members(calls[0].wait))) if calls else 0
        if len(others) > len(leavers) or len(others) + len(leavers) != size:
            return explain.with_lines(blames, [advice])
        # A branch on the rank is right around a sub-group's collective.
        is_lone = size == len(self._ranks) and not may_have_come
        branch = mistakes.under_a_branch(others, calls[0].site) if is_lone else ""
        if not branch and (advice or len(others) == len(leavers)):
            return explain.with_lines(blames, [advice])
        return explain.with_lines(
            [explain.unanswered_blame(others, calls[0], self._host_of), *blames], [branch]
        )

    def _unanswered(self, rank: int) -> Side | None:
        """The collective in which a rank failed or waits, if it is one. Its last may be long past."""
        failure = self._failures.get(rank)
        calls = self._comparison.last_calls(rank)
        calls = [one for one in calls if (_is_in(one.site, failure.traceback) if failure else one.pending)]
        return calls[0] if len(calls) == 1 else None

    def _gone_from(self, call: Side | None) -> list[int]:
        """The members that have finished or left their groups without making the call."""
        if not call:
            return []
        gone = (self._entered.keys() - self._failures.keys()).intersection(members(call.wait))
        return sorted(rank for rank in gone if not self._has_made(rank, call))

    def _blame_leavers(self, ranks: list[int], detail: str) -> Blame:
        have_finished = all(self._ranks[rank].finished for rank in ranks)
        return explain.left_early_blame(ranks, detail, self._host_of, have_finished=have_finished)

    def _has_made(self, rank: int, call: Side) -> bool:
        return self._entered.get(rank, {}).get(call.wait.group, 0) >= call.wait.number

    def _given_up(self) -> list[Blame]:
        waits, ranks = self._comparison.waits(), sorted(self._overdue)
        frames = (self._comparison.site_of(ranks[0]) or Site([])).frames
        state = f"still in {explain.operation(waits[ranks[0]][:1])} when torch's time-out was over"
        return [explain.blame_for(ranks, state, stack_groups.stack_text(frames), "hang", self._host_of)]

    def _failed_waiting(self) -> set[int]:
        """Ranks whose own wait has ended in an error are not those who never came."""
        return {rank for rank, failure in self._failures.items() if failure.symptom and failure.held}

    def _absent_first(self, blames: list[Blame], absent: set[int]) -> list[Blame]:
        hangs = [one for one in blames if one.cause.kind == "hang"]
        if any(absent.intersection(one.cause.ranks) for one in hangs):
            return sorted(blames, key=lambda one: absent.isdisjoint(one.cause.ranks))
        mains = {rank: (self._records.get(rank) or Record(rank)).main for rank in sorted(absent)}
        seen = [
            Stack(rank, "finished", [])
            if self._ranks[rank].finished
            else Stack(rank, "answered" if it else "silent", it.frames if it else [])
            for rank, it in mains.items()
        ]
        return [
            explain.blame_for(place.ranks, *stack_groups.describe(place), "hang", self._host_of)
            for place in stack_groups.merge(seen)
        ]

    def _host_of(self, rank: int) -> str:
        return self._ranks[rank].host


def _is_in(site: Site, traceback: str) -> bool:
    """Whether the traceback passes through the call, but for its innermost line: errors come in the wait."""
    callers = site.frames[:-1]
    return bool(callers) and all(f'"{frame.file}", line {frame.line},' in traceback for frame in callers[-3:])
