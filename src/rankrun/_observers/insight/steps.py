"""Counts a rank's training steps. Other threads may read the counts, and the program's thread writes them."""

import time
from collections import deque
from collections.abc import Callable


class StepCounter:
    def __init__(self) -> None:
        self.count = 0  # steps that have ended, however many optimizers take part in each
        self.ends: deque[float] = deque(maxlen=33)  # of the last ones, by time.monotonic()
        # Equal on ranks that train a model of one shape, or their shards of it. Empty before the first step.
        self.model = ""
        # Each is called once, on the program's thread, as the next step ends outside any compiled code or
        # CUDA graph. Any thread may add one.
        self.soon: list[Callable[[], object]] = []

    def ended(self) -> None:
        self.count += 1
        self.ends.append(time.monotonic())
        while self.soon:
            try:  # noqa: SIM105
                self.soon.pop()()
            except Exception:
                pass  # an error in a check ends only the check


STEPS = StepCounter()
