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
from rankrun._observers.insight.shims.spies import GATE
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.attention import Attention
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

_INPUT, _LOSS, _GRADIENT, _ANY = range(4)
_FREE_LOOKS = 16  # at the parameters. If all were for nothing, later ones are rare
_RARELY = 128  # steps
_FETCH_TIME = 0.1  # seconds of short steps, whose values come from a GPU together
_MOST_WAITING = 1024
_AFTER_ALL = 1 << 52  # turns

Moment = tuple[int, int, int]  # the step, the turn and the place


class FiniteCheck:
    def __init__(
        self, link: AgentLink, attention: Attention, inputs: Callable[[], list[Any]], turn: Callable[[], int]
    ) -> None:
        """`inputs` gives what is still alive of the latest batch."""
        self._link, self._attention, self._inputs, self._turn = link, attention, inputs, turn
        self._reader = Reader()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first: Moment | None = None  # of the latest run of steps with such a value
        self._last = 0  # that run's last step
        self._is_cleared = self._did_harm = False  # the parameters were finite after that, or were not
        self._looks = self._next_look = 0
        # Only with a GPU:
        self._waiting: list[tuple[Moment, Any]] = []
        self._largest: list[Any] = []  # of the inputs for the next backward pass
        self._fetched_at = 0.0
        self._bad_input = -1, -1  # the latest step and turn that had one

    def forward(self, model: Any, inputs: object) -> None:
        """By the time that a GPU's values are known, its batch is gone."""
        if found := [one for one in tensors_in(inputs) if is_deferred(one)]:
            self._largest = [one.max().float() for one in _floating(found)[:2]]

    def backward(self, loss: Any) -> None:
        while self._largest:
            self._note(_INPUT, self._largest.pop())
        if (loss := readable(loss)) is not None and loss.numel() == 1 and loss.is_floating_point():
            # The sum is a copy, since a compiled model may reuse its outputs.
            self._note(_LOSS, loss.detach().sum(dtype=torch.float32) if is_deferred(loss) else loss.item())

    def gradient(self, gradient: Any) -> None:
        total = (gradient.detach() if gradient.requires_grad else gradient).sum(dtype=torch.float32)
        self._note(_GRADIENT if GATE.is_open else _ANY, total if is_deferred(total) else total.item())

    def stepped(self, optimizer: Any) -> None:
        if self._waiting or self._reader.waiting:
            if not self._attention.has_short_steps or time.monotonic() > self._fetched_at + _FETCH_TIME:
                self._fetch()
            self._reader.poll()
        if GATE.is_open or self._first:
            self._optimizers.add(optimizer)
        if self._reader.waiting:
            STEPS.spare = 0
        if not self._first or self._did_harm:
            return
        STEPS.spare = 0
        # It looks again after a good look, since another optimizer of the same iteration may follow.
        if self._is_cleared and STEPS.count > self._last + 1:
            self._first = None
        elif STEPS.count >= self._next_look:
            self._look()

    def asked(self, is_failing: bool) -> None:
        """It comes on the link's thread."""
        if is_failing and not self._did_harm:
            self._fetch()
            self._reader.finish()
            self._is_cleared |= STEPS.count > self._last + 1  # too long ago to be the cause
            if (not self._first or self._is_cleared) and self._has_bad_input():  # it failed before backward
                self._suspect((STEPS.count, self._turn(), _INPUT))
        self._tell()

    def finish(self) -> None:
        self._fetch()
        self._reader.finish()
        if self._first and not self._is_cleared:
            self._look()
            self._reader.finish()

    def _has_bad_input(self) -> bool:
        found = _floating(self._inputs()) if GATE.is_open else []
        return any(_is_bad(one.max().item()) for one in found if not is_deferred(one))

    def _note(self, place: int, value: Any) -> None:
        if self._did_harm:
            return
        if type(value) is not float:
            self._waiting.append(((STEPS.count, self._turn(), place), value))
            if len(self._waiting) >= _MOST_WAITING:  # no optimizer of torch's steps
                self._fetch()
        elif not isfinite(value):
            turn = self._turn() + _AFTER_ALL * self._was_harmed()
            self._suspect((STEPS.count, turn, _INPUT if self._has_bad_input() else place))

    def _was_harmed(self) -> bool:
        """Whether the NaN came from the parameters. Uneven inputs may have shifted the ranks' turns."""
        if STEPS.count < self._next_look:
            return False
        return any(one.isnan().any() for one in self._samples() if not is_deferred(one))

    def _samples(self) -> list[Any]:
        everything = [one for its in self._optimizers for one in optimizers.parameters_of(its)]
        return [sample(one) for one in map(readable, some(everything)) if one is not None]

    def _suspect(self, moment: Moment) -> None:
        if self._did_harm:
            return
        if not self._first or self._is_cleared or moment[0] > self._last + 1:
            self._first, self._is_cleared = moment, False
        self._last, STEPS.spare = moment[0], 0

    def _fetch(self) -> None:
        waiting, self._waiting, self._fetched_at = self._waiting, [], time.monotonic()
        moments = [moment for moment, _ in waiting]

        def arrived(copies: list[Any]) -> None:
            for (step, turn, place), value in zip(moments, copies[0].tolist(), strict=True):
                if place == _INPUT:
                    self._bad_input = (step, turn) if _is_bad(value) else self._bad_input
                elif not isfinite(value):
                    self._suspect((step, turn, _INPUT if self._bad_input == (step, turn) else place))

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

        def arrived(copies: list[Any]) -> None:
            values = torch.cat(copies)
            self._is_cleared = bool(values.isfinite().all())
            if not self._did_harm and values.isnan().any():
                self._did_harm = True
                self._tell()

        if samples := self._samples():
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
