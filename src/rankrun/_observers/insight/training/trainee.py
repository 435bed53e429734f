"""Tells a rank's checks what its program does. Each has a method for each event that it cares about."""

import weakref
from functools import partial
from typing import Any

from rankrun._observers.insight.shims.spies import GATE
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.training.attention import Attention
from rankrun._observers.insight.training.fingerprints import Fingerprinter
from rankrun._observers.insight.training.finite import FiniteCheck
from rankrun._observers.insight.training.messages import AskNonFinite
from rankrun._observers.insight.training.order import OrderCheck
from rankrun._observers.insight.training.tensors import tensors_in
from rankrun._rank.link import AgentLink

_EVENTS = ["began", "drawn", "loaded", "exhausted"]  # a loader's
_EVENTS += ["wrapped", "forward", "backward", "gradient", "stepped", "asked", "finish"]


class _Inputs:
    """Knows the latest batch of a loader and of a model, for as long as the program keeps them."""

    def __init__(self) -> None:
        self._loaded: list[weakref.ref[Any]] = []
        self._given: list[weakref.ref[Any]] = []

    def __call__(self) -> list[Any]:
        return [tensor for one in self._given + self._loaded if (tensor := one()) is not None]

    def loaded(self, iterator: object, batch: object) -> None:
        self._loaded = list(map(weakref.ref, tensors_in(batch)))

    def forward(self, model: object, inputs: object) -> None:
        self._given = list(map(weakref.ref, tensors_in(inputs)))


class Trainee:
    def __init__(self, link: AgentLink) -> None:
        inputs, self._attention = _Inputs(), Attention()
        fingerprinter = Fingerprinter(link, self._attention, inputs, partial(self.hear, "gradient"))
        finite = FiniteCheck(link, self._attention, inputs, fingerprinter.turn)
        self._listen([inputs, finite, fingerprinter, OrderCheck(link, self._attention)])
        link.handlers[AskNonFinite] = lambda question, _: self.hear("asked", question.is_failing)
        link.before_done.append(partial(self.hear, "finish"))

    def stepped(self, optimizer: object) -> None:
        attention = self._attention
        STEPS.spare = attention.review_at - STEPS.count - 1  # a check may lower it
        self.hear("stepped", optimizer)
        if STEPS.count >= attention.review_at:
            attention.review()
        STEPS.spare = 0 if GATE.is_open else max(STEPS.spare, 0)

    def hear(self, event: str, *details: object) -> None:
        for method in self._methods[event]:
            try:
                method(*details)
            except Exception:
                self._listen([check for check in self._checks if check is not method.__self__])

    def _listen(self, checks: list[object]) -> None:
        self._checks = checks
        self._methods = {
            name: [getattr(one, name) for one in checks if hasattr(one, name)] for name in _EVENTS
        }
