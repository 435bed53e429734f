"""Counts a rank's training steps. Other threads may read the counts, and the program's thread writes them."""

import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

from rankrun._observers.insight.shims import optimizers


class StepCounter:
    def __init__(self) -> None:
        self.count = 0  # steps that have ended, however many optimizers take part in each
        self.ends: deque[float] = deque(maxlen=256)  # of the last ones, by time.monotonic()
        # Equal on ranks that train a model of one shape, or their shards of it. Empty before the first step.
        self.model = ""
        # Each is called once, on the program's thread, as the next step ends outside any compiled code or
        # CUDA graph. Any thread may add one.
        self.soon: list[Callable[[], object]] = []
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that took part in the last
        self._described: Callable[[], object] = lambda: None  # gives the optimizer that `model` stands for
        self._is_alone = False  # it was the only one in the last two
        # So many steps of that optimizer may be counted and no more, and so many have been.
        self.spare = self.unheard = 0
        self._hearers: list[Callable[[Any], object]] | None = None

    def listen(self, *hearers: Callable[[Any], object]) -> None:
        """Begins to count, unless it has. The hearers get the optimizer of each step that does not pass."""
        if self._hearers is None:
            self._hearers = []
            optimizers.after_each_step(self._heard, self.passes)
        self._hearers += hearers

    def is_first(self, optimizer: object) -> bool:
        """Whether its next step would be the first of an iteration."""
        return not self._stepped or optimizer in self._stepped

    def passes(self, optimizer: object) -> bool:
        """Counts a step that nobody else needs to hear of, if it is one."""
        if not self.spare or self.soon or not self._is_alone or optimizer is not self._described():
            return False
        self.spare, self.unheard, self.count = self.spare - 1, self.unheard + 1, self.count + 1
        self.ends.append(time.monotonic())
        return True

    def stepped(self, optimizer: Any) -> None:
        """An iteration is counted at its first optimizer's step, and lasts until one of them steps again."""
        if not self.is_first(optimizer):
            self._stepped.add(optimizer)
            self._is_alone = False
            return
        self._is_alone = len(self._stepped) == 1 and not optimizers.may_step_within_itself(optimizer)
        self._stepped.clear()
        self._stepped.add(optimizer)
        if self._described() is not optimizer:
            self._described = weakref.ref(optimizer)
            shapes = list(map(optimizers.whole_shape, optimizers.parameters_of(optimizer)))
            self.model = f"{zlib.crc32(repr(shapes).encode()):08x}"
        self.ended()

    def ended(self) -> None:
        self.count += 1
        self.ends.append(time.monotonic())
        while self.soon:
            try:  # noqa: SIM105
                self.soon.pop()()
            except Exception:
                pass  # an error in a check ends only the check

    def _heard(self, optimizer: Any) -> None:
        self.stepped(optimizer)
        for hearer in self._hearers or ():
            hearer(optimizer)


STEPS = StepCounter()
