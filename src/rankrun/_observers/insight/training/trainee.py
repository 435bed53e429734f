"""Tells a rank's checks what its program does. Each has a method for each event that it cares about."""

import weakref
from typing import Any

from rankrun._observers.insight.training.fingerprints import Fingerprinter
from rankrun._observers.insight.training.finite import FiniteCheck
from rankrun._observers.insight.training.messages import AskNonFinite
from rankrun._observers.insight.training.order import OrderCheck
from rankrun._observers.insight.training.tensors import tensors_in
from rankrun._rank.link import AgentLink

_EVENTS = ("drawn", "loaded", "wrapped", "forward", "backward", "gradient", "stepped", "asked", "finish")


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
        inputs = _Inputs()
        fingerprinter = Fingerprinter(link, inputs, lambda gradient: self.hear("gradient", (gradient,)))
        self._listen([inputs, FiniteCheck(link, inputs), fingerprinter, OrderCheck(link)])
        link.handlers[AskNonFinite] = lambda question, _: self.hear("asked", (question.is_failing,))
        link.before_done.append(lambda: self.hear("finish", ()))

    def hear(self, event: str, details: tuple[Any, ...]) -> None:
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
