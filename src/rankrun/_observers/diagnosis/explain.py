"""Deadlocks and mismatches in words. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from rankrun._driver.evidence import Blame, left_early, was_or_were
from rankrun._model import stack_groups
from rankrun._model.report import Cause
from rankrun._model.stack_groups import name_ranks
from rankrun._model.stacks import installed_part
from rankrun._observers.diagnosis import mistakes, waits
from rankrun._observers.diagnosis.compare import Comparison, Disagreement, Side
from rankrun._observers.diagnosis.messages import Probed, Record, Site, Wait

MOST_PLACES = 6
LEFT_RUNNING = "It is left running, because of --on-deadlock warn."
_MOST_CLAUSES = _MOST_FUNCTIONS = 8
_TRANSFERS = {"send": "to send to", "recv": "to receive from"}
HostOf = Callable[[int], str]


def blames_of_proof(proof: waits.Proof, reports: Mapping[int, Probed], host_of: HostOf) -> list[Blame]:
    """Makes a cause for each operation and place, the odd ranks first, or one for ranks that left."""
    blocked = _blocked(proof, reports)
    if not proof.leavers:
        return [blame_for(ranks, state, stack, "deadlock", host_of) for ranks, state, stack in blocked]
    return [left_early_blame(proof.leavers, _with_stacks(blocked), host_of)]


def deadlock_note(proof: waits.Proof, reports: Mapping[int, Probed]) -> str:
    blocked = _blocked(proof, reports)[:MOST_PLACES]
    if proof.leavers:
        lines = [f"{name_ranks(proof.leavers)} finished too early.", *_with_stacks(blocked).splitlines()]
    else:
        lines = ["the job is deadlocked.", *(stack_groups.heading(one.ranks, one.state) for one in blocked)]
    return "\n".join([*lines, LEFT_RUNNING])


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
        words = f"{operation([proof.stuck[rank] for rank in ranks])} {stack_groups.where(frames)}".rstrip()
        found.append(_Blocked(ranks, f"blocked in {words}", stack_groups.stack_text(frames)))
    return found


def _with_stacks(blocked: list[_Blocked]) -> str:
    shown = blocked[:MOST_PLACES]
    return "".join(f"{stack_groups.heading(ranks, state)}:\n{stack}" for ranks, state, stack in shown)


def blame_for(ranks: list[int], state: str, stack: str, kind: str, host_of: HostOf) -> Blame:
    said = was_or_were(state)
    return Blame(Cause(ranks, host_of(ranks[0]), said[0], stack, kind), said[len(ranks) > 1])


def capital(text: str) -> str:
    return text[0].upper() + text[1:]


def blames_of_mismatch(
    mismatch: Disagreement,
    records: Mapping[int, Record],
    host_of: HostOf,
    *,
    hangs: bool,
    advises: bool = True,
) -> list[Blame]:
    """Makes a cause of each side, the likely culprit first. That one also says what to change."""
    sides, lines = _in_order(mismatch, records)
    blames = [
        blame_for(
            side.ranks,
            _state(side, records, hangs),
            stack_groups.stack_text(side.site.frames),
            "mismatch",
            host_of,
        )
        for side in sides
    ]
    return with_lines(blames, lines if advises else lines[:1])


def mismatch_lines(mismatch: Disagreement, records: Mapping[int, Record]) -> list[str]:
    sides, lines = _in_order(mismatch, records)
    return [
        *(stack_groups.heading(side.ranks, _state(side, records, True)) for side in sides[:MOST_PLACES]),
        *lines,
    ]


def disagreement(mismatch: Disagreement, records: Mapping[int, Record]) -> list[str]:
    return _in_order(mismatch, records)[1]


def blames_of_leavers(
    deserted: Mapping[int, list[int]], comparison: Comparison, host_of: HostOf
) -> list[Blame]:
    waits_of, groups = comparison.waits(), defaultdict(list)
    for rank in sorted(deserted):
        frames = (comparison.site_of(rank) or Site([])).frames
        state = f"blocked in {operation([waits_of[rank][0]])} {stack_groups.where(frames)}".rstrip()
        groups[state, stack_groups.stack_text(frames)].append(rank)
    blocked = [_Blocked(ranks, state, stack) for (state, stack), ranks in groups.items()]
    leavers = sorted({rank for ranks in deserted.values() for rank in ranks})
    return [left_early_blame(leavers, _with_stacks(blocked), host_of)]


def with_lines(blames: Sequence[Blame], lines: Iterable[str]) -> list[Blame]:
    """Adds sentences to the message of the first cause."""
    first, *others = blames
    message = "\n".join([first.cause.message, *filter(None, lines)])
    return [first._replace(cause=replace(first.cause, message=message)), *others]


def who_waits(comparison: Comparison, waiting: Collection[int]) -> str:
    """Follows a ring or a pipeline. It says nothing where all simply wait in one collective."""
    waits_of, awaited = comparison.waits(), comparison.awaited()
    clauses: dict[tuple[str, frozenset[int]], list[int]] = defaultdict(list)
    for rank in sorted(awaited.keys() & waiting):
        operations = {wait.operation for wait in waits_of[rank]}
        verb = _TRANSFERS.get(min(operations), "") if len(operations) == 1 else ""
        clauses[verb or "for", awaited[rank]].append(rank)
    if len(clauses) < 2:
        return ""
    said = [
        f"{name_ranks(ranks)} wait{'s' * (len(ranks) == 1)} {verb} {name_ranks(whom)}"
        for (verb, whom), ranks in islice(clauses.items(), _MOST_CLAUSES)
    ]
    chain = capital("; ".join(said) + ("; and so on." if len(clauses) > _MOST_CLAUSES else "."))
    if astray := comparison.astray():
        skipped = operation([astray[1]._replace(peer=None)])
        chain += f"\n{capital(name_ranks(astray[0]))} went on without {skipped}."
    return chain


def astray_first(blames: list[Blame], comparison: Comparison, host_of: HostOf) -> list[Blame]:
    """Gives the ranks that passed a collective over a cause of their own, ahead of those beside them."""
    found, parts = comparison.astray(), list[Blame]()
    astray = set(found[0] if found else ())
    for cause, _ in blames if astray else ():
        state = cause.message.partition("\n")[0].removeprefix("was ")
        for ranks in filter(None, (astray.intersection(cause.ranks), set(cause.ranks) - astray)):
            parts.append(blame_for(sorted(ranks), state, cause.traceback, cause.kind, host_of))
    return sorted(parts, key=lambda one: astray.isdisjoint(one.cause.ranks)) or blames


def _in_order(mismatch: Disagreement, records: Mapping[int, Record]) -> tuple[list[Side], list[str]]:
    culprit, advice = mistakes.of_mismatch(mismatch, records)
    sides = sorted(mismatch.sides, key=lambda side: side is not culprit)
    forms: dict[str, list[int]] = defaultdict(list)
    has_one_root = len({side.wait.peer for side in sides} - {None}) < 2  # which not every rank can tell
    for side in sides:
        forms[_form([side.wait._replace(peer=None) if has_one_root else side.wait])] += side.ranks
    calls = [f"{form} on {name_ranks(ranks)}" for form, ranks in islice(forms.items(), MOST_PLACES)]
    wait = sides[0].wait
    said = f"Collective {wait.number} of {_group(wait)} differs: {', against '.join(calls)}."
    if not (mismatch.odd or culprit):
        said += f" {'Either' if len(forms) == 2 else 'Any'} side may be at fault."
    return sides, ["\n".join([said, *_trails(mismatch)]), *filter(None, [advice])]


def _trails(mismatch: Disagreement) -> list[str]:
    """Tells the sides apart where both are at one line of the user's, such as a trainer's fit()."""
    odd, usual = mismatch.sides[0], mismatch.sides[-1]
    for earlier in mismatch.earlier:
        own, others = stack_groups.where(earlier.odd.frames), stack_groups.where(earlier.usual.frames)
        if own and others and own != others:
            places = f"{own} on {name_ranks(odd.ranks)}, and {others} on {name_ranks(usual.ranks)}"
            return [f"Already collective {earlier.number} was called {places}."]
    if stack_groups.where(odd.site.frames) != stack_groups.where(usual.site.frames):
        return []
    lines = []
    for side, other in ((odd, usual), (usual, odd)):
        apart = [frame for frame in side.site.frames if frame not in other.site.frames]
        names = [frame.function for frame in apart if not installed_part(frame.file).startswith("torch/")]
        if names := [name for name in dict.fromkeys(names) if name.isidentifier()][-_MOST_FUNCTIONS:]:
            lines.append(f"{capital(name_ranks(side.ranks))} came there through {' > '.join(names)}.")
    return lines


def _state(side: Side, records: Mapping[int, Record], hangs: bool) -> str:
    called = stack_groups.where(side.site.frames)
    words = f"{operation([side.wait])} {called}".rstrip()
    if not (side.pending and hangs):
        return f"in {words}"
    now = stack_groups.where((records[side.ranks[0]].main or side.site).frames)
    return f"blocked in {words}" + f", waiting for it {now}" * (now not in (called, ""))


def left_early_blame(ranks: list[int], detail: str, host_of: HostOf, *, have_finished: bool = True) -> Blame:
    [left] = left_early(ranks[:1], detail, have_finished=have_finished)
    cause = Cause(ranks, host_of(ranks[0]), left.message, left.traceback, left.kind)
    return Blame(cause, left.predicates[len(ranks) > 1])


def unanswered_blame(ranks: list[int], call: Side, host_of: HostOf) -> Blame:
    called = f"{operation([call.wait])} {stack_groups.where(call.site.frames)}".rstrip()
    state = f"still in {called} when the others had finished"
    return blame_for(ranks, state, stack_groups.stack_text(call.site.frames), "mismatch", host_of)


def operation(alike: list[Wait]) -> str:
    """Words an operation, as in "all_reduce of float[8] (collective 3 of the default group)"."""
    wait, group = alike[0], _group(alike[0])
    if wait.operation == "wait":
        return "wait() on a send or receive"
    if wait.operation == "new_group":
        return f"new_group (forming {group})"
    if waits.is_collective(wait):
        return f"{_form(alike)} (collective {wait.number} of {group})"
    return f"{_form(alike)} ({f'tag {wait.number}, ' * bool(wait.number)}on {group})"


def _form(alike: list[Wait]) -> str:
    wait, peers = alike[0], [one.peer for one in alike if one.peer is not None]
    towards = "from" if wait.operation in ("recv", "broadcast", "scatter") else "to"
    words = [wait.operation, f"of {wait.shape}" * bool(wait.shape)]
    words.append(f"{towards} {name_ranks(peers)}" if peers else "from any rank" * (wait.operation == "recv"))
    return " ".join(filter(None, words))


def _group(wait: Wait) -> str:
    return (
        "the default group"
        if wait.group == "0"
        else f"group {wait.group} of {name_ranks(waits.members(wait))}"
    )
