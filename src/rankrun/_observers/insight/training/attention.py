"""Looks away from steps that are so short that looking would slow them.

Then only the gradient is noted, which is enough to name the rank and the step of a NaN. A check that needs
the batch or the loss asks for a few steps' attention.
"""

from rankrun._observers.insight.shims.spies import GATE
from rankrun._observers.insight.steps import STEPS

_SHORT_STEP = 0.04  # seconds
_EARLY_STEPS = 32
_REVIEW_STEPS = 61  # a prime, so that the steps that are heard meet each phase of a periodic program


class Attention:
    def __init__(self) -> None:
        self.has_short_steps = False
        self.has_gradient = False  # one has been noted since the last review
        self.review_at = _EARLY_STEPS

    def keep(self, steps: int) -> None:
        until, STEPS.spare = STEPS.count + steps, 0
        GATE.is_open, self.review_at = True, max(self.review_at, until) if GATE.is_open else until

    def review(self) -> None:
        ends = STEPS.ends
        self.has_short_steps = ends[-1] - ends[0] < _SHORT_STEP * (len(ends) - 1)
        GATE.is_open, self.has_gradient = not (self.has_short_steps and self.has_gradient), False
        self.review_at = STEPS.count + _REVIEW_STEPS
