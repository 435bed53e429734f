"""Names the mistake that the records fit, with its cure, and says nothing where none does. No I/O."""

import os
from collections.abc import Iterable, Mapping

from rankrun._model.stack_groups import name_ranks
from rankrun._model.stacks import installed_part
from rankrun._observers.diagnosis.compare import Comparison, Disagreement, Side
from rankrun._observers.diagnosis.messages import CodeBlock, Record, Site, Wait

_DDP = "torch/nn/parallel/distributed.py"
_MOST_NAMES = 3
_SAME_STEPS = (
    "Either the numbers of batches differ: even them out, as DistributedSampler does, or use DDP's join(). "
    "Or a `break` or `continue` is not taken by all: let the ranks decide that together."
)
MODELS_DIFFER = (
    "The ranks seem to have built different models. Give all the same layers and sizes, "
    "and take none of those from a rank's own data."
)


def of_mismatch(mismatch: Disagreement, records: Mapping[int, Record]) -> tuple[Side | None, str]:
    """Also returns the side at fault, where the mistake shows that better than the ranks' numbers do."""
    sides = mismatch.sides
    for side in sides:
        if said := unused_parameters(records, side.ranks):
            return side, said
    if all(is_making_ddp(side.site) for side in sides):
        return None, MODELS_DIFFER
    if len({(side.wait.operation, side.wait.shape) for side in sides}) == 1:
        return None, f"{sides[0].wait.operation} needs the same root on every rank, given as a global rank."
    pairs = [(sides[0], sides[-1]), (sides[-1], sides[0])]
    fitting = [(one, _left_the_loop(one, other, records)) for one, other in pairs]
    for one, other in pairs:
        fitting.append((one, _only_on_some(one.ranks, one.site, other.site, _taken(other.ranks, records))))
    for earlier in mismatch.earlier:  # a call of its own may have passed for one of the others'
        taken = _taken(sides[-1].ranks, records)
        said = _only_on_some(sides[0].ranks, earlier.odd, earlier.usual, taken)
        fitting.append((sides[0], said.replace("this call", "an earlier call", 1)))
    for side, said in fitting:
        if said:
            fits_both = sum(said == other for _, other in fitting) > 1
            return None if mismatch.odd or fits_both else side, said
    return None, _unequal_tensors(sides)


def of_waiting(comparison: Comparison, waiting: Iterable[int]) -> str:
    """For ranks that wait with no difference at any one collective."""
    waits, awaited = comparison.waits(), comparison.awaited()
    stuck = {rank: waits[rank] for rank in waiting if rank in waits}
    needed = set[int]().union(*{awaited[rank] for rank in stuck if rank in awaited})
    said = unused_parameters(comparison.records, sorted(needed))
    return said or (_all_go_first(stuck, comparison.records) if needed and needed <= stuck.keys() else "")


def of_leaving(leavers: list[int], sites: Iterable[Site | None]) -> str:
    """For ranks that finished while others were in collectives that they had called from these sites."""
    known = [site for site in sites if site]
    # Where most ranks have finished, a forward is as likely to be an evaluation of the rest's own.
    is_training = (site.in_backward or (_is_forward(site) and len(known) > len(leavers)) for site in known)
    if known and all(is_training):
        return f"The others were still training, so {name_ranks(leavers)} made fewer steps. {_SAME_STEPS}"
    return ""


def under_a_branch(ranks: list[int], site: Site) -> str:
    """For ranks that are in a collective to which the others never came."""
    return _only_on_some(ranks, site, Site([]), set())


def unused_parameters(records: Mapping[int, Record], ranks: Iterable[int]) -> str:
    culprits = [rank for rank in ranks if rank in records and records[rank].unused is not None]
    if not culprits:
        return ""
    names = records[culprits[0]].unused or []
    listed = ", ".join(names[:_MOST_NAMES]) + (
        f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    )
    return (
        f"The last backward of {name_ranks(culprits)} left parameters without gradients"
        f"{f' ({listed})' * bool(names)}, so DDP never reduced them there. "
        "Give DDP find_unused_parameters=True, or use them in every step."
    )


def is_making_ddp(site: Site) -> bool:
    return _calls(site, _DDP, "__init__")


def _taken(ranks: list[int], records: Mapping[int, Record]) -> set[object]:
    """The branches under which any of these ranks has made a collective."""
    sites = (site for rank in ranks for site in records[rank].sites or ())
    return {block[:4] for site in sites for block in site.blocks or ()}


def _only_on_some(ranks: list[int], site: Site, other: Site, taken: set[object]) -> str:
    """Whether the call lies under an `if` on the rank, or under one that the other side has got past."""
    theirs = {block[:2]: block for block in other.blocks or ()}
    is_passed = any(own < its for own, its in _counts(site, other) if own is not None and its is not None)
    branches = [
        block
        for block in site.blocks or ()
        if block.condition and block[:4] != theirs.get(block[:2], ())[:4] and block[:4] not in taken
        if is_passed
        or block.tests == "rank"
        or (block.tests == "zero" and ranks == [0] and not block.otherwise)
    ]
    branches.sort(key=lambda block: not block.tests)
    if not branches:
        return ""
    if (*branches[0][:3], not branches[0].otherwise) in taken and branches[0][:2] not in theirs:
        return ""  # the others make their own call in its other branch
    if branches[0][:2] in theirs:
        said = f"The ranks took different branches of `if {branches[0].condition}` at {_place(branches[0])}."
        return f"{said} Both must make the same collectives, with equal tensors."
    block, cure = branches[0], "Every rank of the group must call it, whatever that `if` says."
    # A trainer runs the program's whole step inside DDP's forward, so only what lies below the `if` counts.
    at = max(
        at for at, frame in enumerate(site.frames) if frame.file == block.file and frame.line >= block.line
    )
    site = site._replace(frames=site.frames[at:])
    if _calls(site, "torchmetrics/", "sync"):
        cure = "A metric's compute() gathers from every rank: call it on all, and only print on one."
    elif _calls(site, "torch/distributed/checkpoint/", "") or _calls(site, "torch/nn/modules/", "state_dict"):
        cure = "Saving a sharded model needs every rank: call this on all, and only write the result on one."
    elif _calls(site, _DDP, "forward"):
        cure = "DDP's forward talks to every rank: run it on all, or call model.module on one."
    elif _calls(site, "torch/distributed/fsdp/", "") and not site.in_backward:
        cure = "A sharded model's forward needs every rank: run it on all."
    where = f"`if {block.condition}` at {_place(block)}"
    where = f"where {where} is false" if block.otherwise else f"under {where}"
    return f"Only {name_ranks(ranks)} made this call, {where}. {cure}"


def _left_the_loop(one: Side, other: Side, records: Mapping[int, Record]) -> str:
    """Whether the first side has left a loop in which it made collectives, and the other has not.

    The other may as well be in that loop's next run, with the first making a call of its own in between. Only
    equal counts of the loops around them rule that out.
    """
    if one.site.in_backward or any(own is None or own != its for own, its in _counts(one.site, other.site)):
        return ""
    own_blocks = {block[:4] for block in one.site.blocks or ()}
    if any(block.tests and block[:4] not in own_blocks for block in other.site.blocks or ()):
        return ""  # the loop may be the other's alone this time
    before = records[one.ranks[0]].sites or []
    earlier = {loop for site in before for loop in _loops(site)}
    if other.site.in_backward and any(site.in_backward and not site.frames for site in before):
        earlier.update(_loops(other.site))  # on a GPU only this shows that it has trained too
    left = [block for key, block in _loops(other.site).items() if key in earlier - _loops(one.site).keys()]
    if not left:
        return ""
    them = f"{name_ranks(other.ranks)} {'was' if len(other.ranks) == 1 else 'were'} still"
    said = f"{name_ranks(one.ranks).capitalize()} had left the loop at {_place(left[0])} while {them} in "
    if other.site.in_backward or _is_forward(other.site):
        return f"{said}its {'backward' if other.site.in_backward else 'forward'}. {_SAME_STEPS}"
    return f"{said}it. Every rank must go round it equally often."


def _loops(site: Site) -> dict[tuple[str, int], CodeBlock]:
    return {block[:2]: block for block in site.blocks or () if not block.condition}


def _counts(one: Site, other: Site) -> list[tuple[int | None, int | None]]:
    """Pairs the counts of the loops that both lie in."""
    theirs = _loops(other)
    return [(block.round, theirs[key].round) for key, block in _loops(one).items() if key in theirs]


def _unequal_tensors(sides: list[Side]) -> str:
    """Whether all made the same call, with different tensors."""
    calls = {(side.wait.operation, tuple(frame[:2] for frame in side.site.frames)) for side in sides}
    if len(calls) > 1 or sides[0].site.in_backward or len({side.wait.shape for side in sides}) == 1:
        return ""
    operation = sides[0].wait.operation
    if len({side.wait.shape.partition("[")[0] for side in sides}) > 1:
        return f"{operation} needs the same dtype on every rank, so convert the tensor first."
    more = ", or use all_gather_object" * (operation == "all_gather")
    return (
        f"{operation} needs the same shape on every rank: pad the tensor to a size that all agree on{more}."
    )


def _all_go_first(stuck: Mapping[int, list[Wait]], records: Mapping[int, Record]) -> str:
    """For ranks that wait only for one another."""
    mains = (records[rank].main or Site([]) for rank in stuck)
    if all(_calls(main, "torch/distributed/pipelining/", "") for main in mains):
        return (
            "The stages disagree on what comes next. Give all the same schedule and number of micro-batches."
        )
    operations = {wait.operation for waits in stuck.values() for wait in waits}
    if operations not in ({"send"}, {"recv"}):
        return ""
    first, other = ("sends", "receive") if operations == {"send"} else ("receives", "send")
    cure = f"Use batch_isend_irecv, or have one rank {other} first."
    return f"Every rank {first} first, so none comes to its {other}. {cure}"


def _is_forward(site: Site) -> bool:
    return _calls(site, _DDP, "forward") or _calls(site, "torch/distributed/fsdp/", "_pre_forward")


def _calls(site: Site, folder: str, function: str) -> bool:
    """Whether the call came through a function of a library whose name has this in it."""
    return any(
        installed_part(one.file).startswith(folder) and function in one.function for one in site.frames
    )


def _place(block: CodeBlock) -> str:
    return f"{os.path.basename(block.file)}:{block.line}"
