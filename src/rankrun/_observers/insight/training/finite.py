"""Notes at every step whether this rank's loss and gradient are finite, before an all-reduce mixes them.

Such a value alone is no fault: a GradScaler, or the program, may skip the step or mend the gradient. So it is
reported only once a parameter has become NaN, or when the driver asks. An input counts only if the loss or
the gradient that came from it is not finite either, since masks and padding need not be.
"""

import time
import weakref
from collections.abc import Callable
from math import inf, isfinite
from typing import Any

from rankrun._observers.insight.shims import optimizers
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.messages import NonFinite
from rankrun._observers.insight.training.tensors import (
    Reader,
    is_deferred,
    readable,
    sample,
    some,
    tensors_in,
    torch,
)
from rankrun._rank.link import AgentLink

_INPUT, _LOSS, _GRADIENT = range(3)
_FREE_LOOKS = 16  # at the parameters. If all were for nothing, later ones are rare
_RARELY = 128  # steps
# Each value from a GPU costs a kernel's launch. In short steps the gradient alone is noted, which names the
# same rank, and many steps' values are fetched together.
_EARLY_STEPS = 32
_SHORT_STEP, _FETCH_TIME = 0.02, 0.5  # seconds
_MOST_WAITING = 1024

Moment = tuple[int, int, int]  # the step, its backward pass, and the place


class FiniteCheck:
    def __init__(self, link: AgentLink, inputs: Callable[[], list[Any]]) -> None:
        """`inputs` gives what is still alive of the latest batch."""
        self._link, self._inputs, self._reader = link, inputs, Reader()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._step = self._backward = 0
        self._first: Moment | None = None  # of the latest run of steps with such a value
        self._last = 0  # that run's last step
        self._is_cleared = self._did_harm = False  # the parameters were finite after that, or were not
        self._looks = self._next_look = 0
        # Only with a GPU:
        self._waiting: list[tuple[Moment, Any]] = []
        self._largest: list[Any] = []  # of the inputs for the next backward pass
        self._fetched_at = 0.0
        self._bad_input = -1, -1  # the latest step and pass that had one
        self._has_gradient = self._is_thrifty = False

    def forward(self, model: Any, inputs: object) -> None:
        """By the time that a GPU's values are known, its batch is gone."""
        if not self._is_thrifty and (found := [one for one in tensors_in(inputs) if is_deferred(one)]):
            self._largest = [one.max() for one in _floating(found)[:2]]

    def backward(self, loss: Any) -> None:
        self._backward = self._backward + 1 if self._step == STEPS.count else 0
        self._step = STEPS.count
        while self._largest:
            self._defer(_INPUT, self._largest.pop())
        if self._is_thrifty or (loss := readable(loss)) is None or loss.numel() != 1:
            return
        if is_deferred(loss):  # the sum is a copy, since a compiled model may reuse its outputs
            self._defer(_LOSS, loss.detach().sum(dtype=torch.float32))
        elif not isfinite(loss.item()):
            self._suspect_now(_LOSS)

    def gradient(self, gradient: Any) -> None:
        """Takes that of a small parameter in the first layer, which a NaN reaches on its way back."""
        total = gradient.sum(dtype=torch.float32)
        if is_deferred(total):
            self._has_gradient = True
            self._defer(_GRADIENT, total)
        elif not isfinite(total.item()):
            self._suspect_now(_GRADIENT)

    def stepped(self, optimizer: Any) -> None:
        if self._waiting:
            now, ends = time.monotonic(), STEPS.ends
            is_short = STEPS.count > _EARLY_STEPS and now - ends[0] < _SHORT_STEP * len(ends)
            self._is_thrifty, self._has_gradient = is_short and self._has_gradient, False
            if not is_short or now > self._fetched_at + _FETCH_TIME:
                self._fetch()
            self._reader.poll()
        else:
            self._is_thrifty = False
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
        # Once more after a good look, since another optimizer of the same iteration may follow.
        is_open = self._first and (not self._is_cleared or STEPS.count <= self._last + 1)
        if is_open and STEPS.count >= self._next_look:
            self._look()

    def asked(self, is_failing: bool) -> None:
        """It comes on the link's thread."""
        if is_failing and not self._did_harm:
            self._fetch()
            self._reader.finish()
            self._is_cleared |= STEPS.count > self._last + 1  # too long ago to be the cause
            if (not self._first or self._is_cleared) and self._has_bad_input():  # it failed before backward
                self._suspect((STEPS.count, 0, _INPUT))
        self._tell()

    def finish(self) -> None:
        self._fetch()
        self._reader.finish()
        if self._first and not self._is_cleared:
            self._look()
            self._reader.finish()

    def _has_bad_input(self) -> bool:
        return any(_is_bad(one.max().item()) for one in _floating(self._inputs()) if not is_deferred(one))

    def _suspect_now(self, place: int) -> None:
        if not self._did_harm:
            self._suspect((self._step, self._backward, _INPUT if self._has_bad_input() else place))

    def _suspect(self, moment: Moment) -> None:
        if self._did_harm:
            return
        if not self._first or self._is_cleared or moment[0] > self._last + 1:
            self._first, self._is_cleared = moment, False
        self._last = moment[0]

    def _defer(self, place: int, value: Any) -> None:
        if not self._did_harm:
            self._waiting.append(((self._step, self._backward, place), value))
        if len(self._waiting) >= _MOST_WAITING:  # no optimizer of torch's steps
            self._fetch()

    def _fetch(self) -> None:
        waiting, self._waiting, self._fetched_at = self._waiting, [], time.monotonic()
        moments = [moment for moment, _ in waiting]

        def arrived(copies: list[Any]) -> None:
            for (step, backward, place), value in zip(moments, copies[0].tolist(), strict=True):
                if place == _INPUT:
                    self._bad_input = (step, backward) if _is_bad(value) else self._bad_input
                elif not isfinite(value):
                    self._suspect((step, backward, _INPUT if self._bad_input == (step, backward) else place))

        if waiting:
            device = waiting[0][1].device
            values = [one if one.device == device else one.to(device) for _, one in waiting]
            self._reader.read([torch.stack(values).detach()], arrived)

    def _look(self) -> None:
        """Tells the driver if a parameter is NaN. One that is infinite may be a mask, or soon be NaN too."""
        if self._did_harm:
            return
        self._looks += 1
        self._next_look = STEPS.count + _RARELY * (self._looks >= _FREE_LOOKS)
        everything = [one for its in self._optimizers for one in optimizers.parameters_of(its)]
        samples = [sample(one) for one in map(readable, some(everything)) if one is not None]

        def arrived(copies: list[Any]) -> None:
            values = torch.cat(copies)
            self._is_cleared = bool(values.isfinite().all())
            if not self._did_harm and values.isnan().any():
                self._did_harm = True
                self._tell()

        if samples:
            self._fetch()  # or a later answer would clear what came before it
            self._reader.read(samples, arrived)

    def _tell(self) -> None:
        moment = self._first if self._first and not self._is_cleared else (-1, 0, 0)
        self._link.send(NonFinite(self._link.rank, *moment, self._did_harm))


def _floating(tensors: list[Any]) -> list[Any]:
    found = (one for one in map(readable, tensors) if one is not None and one.is_floating_point())
    return [one.detach() for one in found if one.itemsize > 1]  # 8-bit floats have no max


def _is_bad(largest: float) -> bool:
    """Judges an input by its largest value, so that a mask's -inf passes."""
    return not largest < inf
