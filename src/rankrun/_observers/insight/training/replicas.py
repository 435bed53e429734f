"""Compares the ranks' fingerprints of each iteration, and words what is wrong with their models or data.

Ranks are replicas if they share a DistributedDataParallel. Without one they are if their own gradients
differed, and yet they stepped with the same. Local SGD, shards and unrelated models never show that.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from rankrun._base.text import shorten
from rankrun._driver.observing import JobView
from rankrun._model.report import Finding
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.insight.training.messages import DIGITS, Fingerprint, RepeatedOrder
from rankrun._wire.loop import Timer

_HELD_PER_RANK, _HELD_ANYWAY = 4, 1024  # fingerprints that wait for those of other ranks
_MOST_SUSPECTS = 64
_BATCHES = 4  # so many different ones must agree, since a benchmark may rightly repeat a few
_GATHER_TIME = 1.0


class _Twins(NamedTuple):
    """Ranks that have had the same batches in each iteration that was compared since `step`."""

    ranks: list[int]
    step: int
    batches: set[str]


class Replicas:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._open: dict[tuple[str, int], dict[int, Fingerprint]] = {}  # by model and iteration
        self._held, self._room = 0, _HELD_ANYWAY + _HELD_PER_RANK * len(job.ranks)
        self._parted: dict[str, Finding] = {}  # by model, until the next iteration confirms it
        self._twins: dict[str, _Twins] = {}
        self._orders: dict[int, RepeatedOrder] = {}
        self._found: set[str] = set()
        self._timer: Timer | None = None
        self._is_over = False

    def hear(self, one: Fingerprint) -> None:
        key = one.model, one.iteration
        known = self._open.setdefault(key, {})
        self._held += one.rank not in known
        known[one.rank] = one._replace(parameters=sys.intern(one.parameters))
        if len(known) >= one.size:
            self._judge(key)
        while self._held > self._room:
            self._judge(next(iter(self._open)))

    def hear_order(self, order: RepeatedOrder) -> None:
        self._orders[order.rank] = order
        self._timer = self._timer or self._job.loop.later(_GATHER_TIME, self._find_order)

    def close(self) -> None:
        self._is_over = True
        for key in list(self._open):
            self._judge(key)
        for finding in self._parted.values():
            self._find(finding)
        if self._timer:
            self._timer.cancel()
            self._find_order()

    def _judge(self, key: tuple[str, int]) -> None:
        prints = [one for _, one in sorted(self._open.pop(key).items())]
        self._held -= len(prints)
        if len(prints) > 1:
            self._compare_parameters(key[0], prints)
            self._compare_batches(key[0], prints)

    def _compare_parameters(self, model: str, prints: list[Fingerprint]) -> None:
        earlier = self._parted.pop(model, None)
        if prints[0].wrapper:
            groups = [prints] if all(one.parameters for one in prints) else []
        else:
            sharing = _classes((one for one in prints if one.reduced), lambda one: one.reduced)
            groups = [group for group in sharing if len({one.local[-8:] for one in group}) > 1]
        parted = next((group for group in groups if len({one.parameters for one in group}) > 1), None)
        if parted and earlier:
            self._find(earlier)
        elif parted and len(self._parted) < _MOST_SUSPECTS:
            self._parted[model] = _difference(parted, next((one.names for one in prints if one.names), []))

    def _compare_batches(self, model: str, prints: list[Fingerprint]) -> None:
        """Equal inputs must also give equal results, or each rank has its own part of them or own labels."""
        earlier, first = self._twins.pop(model, None), prints[0]
        is_noisy = all(one.is_random and one.batch == first.batch for one in prints)
        fed = (one for one in prints if one.batch)
        classes = _classes(fed, lambda one: is_noisy or (one.batch, one.local, one.wrapper or one.parameters))
        # Without a wrapper's word, some ranks may be peers in a tensor or pipeline. All of them cannot be.
        fewest = 2 if first.wrapper and not is_noisy else first.size
        if not classes or len(classes[0]) < fewest:
            return
        ranks = [one.rank for one in classes[0]]
        twins = earlier if earlier and earlier.ranks == ranks else _Twins(ranks, classes[0][0].step, set())
        twins.batches.add(classes[0][0].batch)
        if len(twins.batches) >= _BATCHES:
            message = (
                f"{name_ranks(ranks)} train on the same batches, first seen at step {twins.step}. "
                "Give each its own data, with a DistributedSampler or a seed of its own"
            )
            self._find(Finding("same_data", ranks, message, step=twins.step))
        elif len(self._twins) < _MOST_SUSPECTS:
            self._twins[model] = twins

    def _find_order(self) -> None:
        first = min(self._orders.values(), key=lambda order: order.step)
        cure = (
            "Call the sampler's set_epoch(epoch) before each epoch"
            if first.has_set_epoch
            else "Seed its generator once, and not before each epoch"
        )
        message = (
            f"the epoch that began at step {first.step} has the order of the one before it on "
            f"{name_ranks(self._orders)}, although its sampler is to shuffle. {cure}"
        )
        finding = Finding("same_order", sorted(self._orders), message, step=first.step)
        self._job.find(finding.kind, finding, quietly=self._is_over)

    def _find(self, finding: Finding) -> None:
        if finding.kind not in self._found:
            self._found.add(finding.kind)
            self._job.find(finding.kind, finding, quietly=self._is_over)


def _classes(
    prints: Iterable[Fingerprint], key: Callable[[Fingerprint], Hashable]
) -> list[list[Fingerprint]]:
    """Groups them, the largest group first."""
    classes: dict[Hashable, list[Fingerprint]] = {}
    for one in prints:
        classes.setdefault(key(one), []).append(one)
    return sorted(classes.values(), key=len, reverse=True)


def _difference(replicas: list[Fingerprint], names: Sequence[str]) -> Finding:
    most, *others = _classes(replicas, lambda one: one.parameters)
    one, other = most[0].parameters, others[0][0].parameters
    places = range(0, max(len(one), len(other)), DIGITS)
    differing = [at // DIGITS for at in places if one[at : at + DIGITS] != other[at : at + DIGITS]]
    name = shorten(names[differing[0]], 100) if differing[0] < len(names) else f"number {differing[0]}"
    which = f"parameter {name if name.isprintable() else repr(name)}"
    which += f" and {len(differing) - 1:,} more" * (len(differing) > 1)
    if len(most) > len(replicas) / 2:
        ranks = sorted(odd.rank for group in others for odd in group)
        who = f"the model on {name_ranks(ranks)} differs from that on {name_ranks(its.rank for its in most)}"
    else:
        ranks = [its.rank for its in replicas]
        who = f"the models on {name_ranks(ranks)} differ"
    if any(its.wrapper == "bypassed" for its in replicas):
        cure = "Call the DistributedDataParallel itself and not its .module, or no gradient is averaged"
    elif most[0].wrapper:
        cure = "Look for what changes it on one rank only, such as a learning rate or a checkpoint"
    else:
        cure = "They share their gradients, so start them from the same parameters and step them alike"
    step = most[0].step
    return Finding(
        "replicas_differ", ranks, f"{who} in {which}, first seen at step {step}. {cure}", step=step
    )
