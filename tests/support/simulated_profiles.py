"""Makes up the profiles that sampling would give, for ranks that step together."""

import random
from collections import Counter

from rankrun._observers.insight.timing.messages import Profile, Spent

WORK = {("train.py:10", "running"): 0.5, ("train.py:11", "running"): 0.4, ("train.py:12", "loading"): 0.1}
WAIT = "train.py:20", "waiting"


class SimulatedRanks:
    """Each round has `steps` steps. A rank's work is a share of a healthy step, by place."""

    def __init__(self, seed=0, steps=20, samples=25, step_seconds=0.1):
        self._rng, self._steps, self._samples, self._step_seconds = (
            random.Random(seed),
            steps,
            samples,
            step_seconds,
        )
        self.step = steps

    def round(self, work, longest=None, closely=False, **fields):
        """`work` is by rank. A place may also have Spent's `evaluates` and `is_occasional`."""
        self.step += self._steps
        longest = longest or 1.1 * max(sum(its.values()) for its in work.values())
        samples = self._samples * (5 if closely else 1)
        seconds = self._steps * self._step_seconds * longest
        made = []
        for rank, its in work.items():
            places = its | {WAIT: longest - sum(its.values())}
            seen = Counter(self._rng.choices(list(places), list(places.values()), k=samples))
            spent = [
                Spent(*place[:2], "", *(place[2:] or (False, False)), count * seconds / samples)
                for place, count in seen.most_common()
            ]
            usual = {"role": "model", "cpu": 1.0, "memory": 10**9}
            made.append(
                Profile(rank, spent, samples, self.step, seconds / self._steps, self._steps, **usual | fields)
            )
        return made
