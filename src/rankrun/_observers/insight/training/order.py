"""Notices when a sampler that shuffles gives one training epoch the order of the last.

An epoch counts as training if one optimizer stepped after several of its batches. So a validation loader may
repeat itself, and so may the first epochs of different models.
"""

import weakref
from typing import Any

from rankrun._observers.insight.shims import spies
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.attention import Attention
from rankrun._observers.insight.training.messages import RepeatedOrder
from rankrun._observers.insight.training.tensors import torch
from rankrun._rank.link import AgentLink

_FEWEST, _MOST = 10, 64  # indices to compare. Ten agree by chance in one epoch of 3.6 million
_WRAPPERS = ("batch_sampler", "sampler")  # the attributes by which one sampler holds another


class _Epoch:
    def __init__(self, iterator: Any) -> None:
        dataset, batches = spies.sources_of(iterator)
        sampler = _shuffler_in(batches)
        self.shuffles, self.has_set_epoch = sampler is not None, hasattr(sampler, "set_epoch")
        # Another dataset of the same length rightly gets the same order.
        self.source = (
            weakref.ref(dataset if hasattr(dataset, "__weakref__") else batches) if self.shuffles else None
        )
        self.indices: list[int] = []
        self.is_exhausted = False
        self.step, self.steps = STEPS.count, 0
        self.is_judged = not self.shuffles
        self.repeats = 0  # how many epochs before it had its order


class OrderCheck:
    def __init__(self, link: AgentLink, attention: Attention) -> None:
        self._link, self._attention = link, attention
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # by iterator
        self._trained: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # by optimizer
        self._latest: _Epoch | None = None  # that has given a batch since the last step
        self._has_told = False

    def began(self, iterator: Any) -> None:
        epoch = self._epochs[iterator] = _Epoch(iterator)
        if epoch.shuffles and not self._has_told:
            self._attention.keep(2)

    def drawn(self, iterator: Any, indices: Any) -> None:
        epoch = self._epochs.get(iterator)
        if epoch and not epoch.is_judged and len(epoch.indices) < _MOST:
            drawn = indices[:_MOST] if isinstance(indices, list) else [indices]
            epoch.indices += [index for index in drawn if type(index) is int]

    def exhausted(self, iterator: Any) -> None:
        if epoch := self._epochs.get(iterator):
            epoch.is_exhausted = True

    def loaded(self, iterator: Any, batch: object) -> None:
        if torch.is_grad_enabled():
            self._latest = self._epochs.get(iterator)

    def stepped(self, optimizer: Any) -> None:
        epoch, self._latest = self._latest, None
        if not epoch or epoch.is_judged:
            return
        epoch.steps += 1
        if epoch.steps < 2 or len(set(epoch.indices)) < _FEWEST:
            self._attention.keep(1)
            return
        last, epoch.is_judged = self._trained.get(optimizer), True
        self._trained[optimizer] = epoch
        if last and _repeats(last, epoch):
            epoch.repeats = last.repeats + 1
            # A few steps to warm up, or to find a learning rate, may come before the first epoch.
            if (last.is_exhausted or last.repeats) and not self._has_told:
                self._has_told = True
                self._link.send(RepeatedOrder(self._link.rank, epoch.step, epoch.has_set_epoch))


def _repeats(last: _Epoch, epoch: _Epoch) -> bool:
    source = epoch.source and epoch.source()
    is_same_data = source is not None and last.source is not None and last.source() is source
    return is_same_data and all(one == other for one, other in zip(last.indices, epoch.indices, strict=False))


def _shuffler_in(sampler: Any, depth: int = 4) -> Any:
    """Returns the sampler, or one that it wraps, which was asked to shuffle."""
    if isinstance(sampler, torch.utils.data.RandomSampler) or getattr(sampler, "shuffle", None) is True:
        return sampler
    inner = (getattr(sampler, name) for name in _WRAPPERS if depth and hasattr(sampler, name))
    return next((found for one in inner if (found := _shuffler_in(one, depth - 1)) is not None), None)
