"""Samples a rank's main thread from the link's thread, and sums up the samples until the driver asks."""

import _thread
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from rankrun._observers.insight.shims import grad_mode, transfers
from rankrun._observers.insight.steps import STEPS
from rankrun._observers.insight.timing.messages import WAITING, AskProfile, Profile, Spent
from rankrun._observers.insight.timing.places import Haste, Locator, Visits
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d

_BUDGET = 0.003  # of a core
_CLOSELY = 5  # times as often
_SHORTEST, _LONGEST = 0.05, 0.5  # between two samples
_LONGEST_WEIGHT = 2.0  # the rest of a longer gap was spent suspended
_IDLE_AFTER = 30.0  # seconds without a beat
_LONG_STEP, _COMPARED_STEPS = 1.25, 32  # times a quick one, among so many
_LEAST_STAGE = 3  # steps for which a send or receive marks a rank as the stage of a pipeline
_MOST_PLACES = 40
_GOLDEN = 0.6180339887  # its multiples fall into step with no loop, and draw on no generator

_Place = tuple[str, str, str, bool, bool]  # the fields of Spent before its seconds


def serve(link: AgentLink) -> None:
    sampler = Sampler(link)
    link.repeat(sampler.sample, _LONGEST)
    link.handlers[AskProfile] = lambda question, _: link.send(sampler.profile(question.closely))
    link.before_done.append(sampler.finish)


class Sampler:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._locator, self._haste, self._visits = Locator(os.getcwd()), Haste(), Visits()
        self._sampled_at, self._used, self._cost, self._phase = time.monotonic(), 0.0, 0.0, link.rank * 0.3
        self._in_step: dict[_Place, float] = {}  # whether a step is long shows only when it has ended
        self._quick_step = math.inf  # seconds
        self._places: dict[_Place, float] = {}
        self._samples = self._beats = self._wanting = self._spinning = 0
        self._counted = (0, 0)  # steps, and collectives
        self._changes: deque[float] = deque(maxlen=_COMPARED_STEPS)  # when more collectives were seen
        self._last_end = (0, 0.0)  # of the steps in the last profile
        self._has_gradients: Callable[[], bool] | None = None  # until a step has ended
        self._evaluated = False
        self._closely: bool | None = None  # until it is first asked
        self._has_transferred, self._stage_until = False, 0  # a step
        self._gpu_memory: int | None = None

    def sample(self) -> float:
        """Returns the seconds until the next."""
        now = time.monotonic()
        weight, self._sampled_at = min(now - self._sampled_at, _LONGEST_WEIGHT), now
        self._notice_beats(now)
        if frame := sys._current_frames().get(self._link.main_thread):
            where, doing, inside, trains, wants_core = self._locator.glimpse(frame)
            del frame  # it keeps the program's objects alive
            evaluates = not trains and self._has_gradients is not None and not self._has_gradients()
            self._evaluated |= evaluates
            step = self._counted[0]
            place = where, doing, inside, evaluates, step > 0 and self._visits.is_periodic(where, step)
            self._in_step[place] = self._in_step.get(place, 0.0) + weight
            self._samples += 1
            self._wanting += wants_core
            self._spinning += wants_core and doing == WAITING
        ends = self._ends()
        if not ends or now - ends[-1] > _IDLE_AFTER:
            return _LONGEST
        # All of this thread's time counts, that of waking up and of answering too.
        used, self._used = self._used, time.thread_time()
        self._cost += (min(self._used - used, _LONGEST * _BUDGET) * bool(used) - self._cost) / 32
        self._phase = (self._phase + _GOLDEN) % 1
        pause = max(self._cost / _BUDGET, _SHORTEST) * (0.5 + self._phase)
        return pause / _CLOSELY if self._closely else pause

    def profile(self, closely: bool) -> Profile:
        self._closely = closely
        self._haste.set(closely)
        ends = list(self._ends())[-_COMPARED_STEPS:]
        if lengths := sorted(end - start for start, end in pairwise(ends)):
            self._quick_step = lengths[len(lengths) // 4]
        self._settle(time.monotonic() - ends[-1] if ends else 0)
        places, self._places = self._places, {}
        step, (earlier, then) = STEPS.count, self._last_end
        if step > earlier:
            self._last_end = step, STEPS.ends[-1]
            if not earlier:
                earlier, then = step - len(STEPS.ends) + 1, STEPS.ends[0]
        if self._has_transferred:
            self._has_transferred, self._stage_until = False, step + _LEAST_STAGE
        made = Profile(
            self._link.rank,
            _summed_up(places),
            self._samples,
            step,
            (self._last_end[1] - then) / (step - earlier) if step > earlier else 0.0,
            self._beats,
            None if step < self._stage_until else STEPS.model,
            self._spinning / max(self._wanting, 1),
            self._gpu_memory,
        )
        self._samples = self._beats = self._wanting = self._spinning = 0
        transfers.on_next(self._transferred)
        if not STEPS.soon:
            STEPS.soon.append(self._between_steps)
        return made

    def finish(self) -> None:
        with suppress(Exception):
            if self._closely is not None:
                self._link.send(self.profile(closely=False)._replace(is_last=True))

    def _ends(self) -> deque[float]:
        return STEPS.ends or self._changes

    def _notice_beats(self, now: float) -> None:
        steps, collectives = self._counted
        self._counted = STEPS.count, 0 if STEPS.count else sum(c10d.operations_begun().values())
        if self._counted == (steps, collectives):
            return
        if not STEPS.count:
            self._changes.append(now)
        self._beats += self._counted[0] - steps or max(self._counted[1] - collectives, 0)
        ends, ended = self._ends(), self._counted[0] - steps or 1
        # The samples so far are of the first of the steps that have ended.
        self._settle(ends[-ended] - ends[-ended - 1] if len(ends) > ended else 0)
        self._evaluated = False

    def _settle(self, step_seconds: float) -> None:
        in_step, self._in_step = self._in_step, {}
        is_long = step_seconds > _LONG_STEP * self._quick_step
        for (where, doing, inside, evaluates, is_periodic), seconds in list(in_step.items()):
            place = where, doing, inside, evaluates or (is_long and self._evaluated), is_periodic or is_long
            self._places[place] = self._places.get(place, 0.0) + seconds

    def _transferred(self) -> None:
        self._has_transferred = True

    def _between_steps(self) -> None:
        """Runs on a thread of the program's."""
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            self._gpu_memory = cuda.memory_allocated()
        if not self._has_gradients and _thread.get_ident() == self._link.main_thread:
            self._has_gradients = grad_mode.reader()


def _summed_up(places: dict[_Place, float]) -> list[Spent]:
    """Lists the longest first. Of the rest it keeps only what the rank was doing."""
    ranked = sorted(places.items(), key=lambda item: -item[1])
    kept = dict(ranked[:_MOST_PLACES])
    for (_, doing, _, evaluates, is_occasional), seconds in ranked[_MOST_PLACES:]:
        place = "", doing, "", evaluates, is_occasional
        kept[place] = kept.get(place, 0.0) + seconds
    return [Spent(*place, round(seconds, 4)) for place, seconds in kept.items()]
