"""Stops a rank before each step or collective that has a fault for it, and carries the fault out.

Every rank stops where a preemption is due, so that all are warned in the same step. A rank with no stop
gets no hook.
"""

import os
import signal
import sys
import time
from itertools import count
from queue import SimpleQueue
from typing import Any

from rankrun._model import faults, stacks
from rankrun._model.faults import COLLECTIVE, STEP, Fault, Milestone
from rankrun._observers.injection.messages import AtFault, Passing, Proceed
from rankrun._observers.injection.shims import collectives
from rankrun._observers.insight.shims import optimizers
from rankrun._observers.insight.steps import STEPS
from rankrun._rank.link import AgentLink
from rankrun._rank.stack import stack_of

_LONGEST_SLEEP = 3600.0


def serve(link: AgentLink) -> None:
    every = faults.faults_of(link.variables.get(faults.VARIABLE, "").split())
    stops = _FaultStops(link, every)
    link.handlers[Proceed] = lambda answer, _: stops.answers[answer.unit, answer.number].put(answer.fires)
    units, begun = {unit for unit, _ in stops.answers}, count(faults.FIRST[COLLECTIVE])

    def stepping(optimizer: Any) -> None:
        if STEPS.is_first(optimizer):
            stops.reach(STEP, STEPS.count)

    if STEP in units:
        STEPS.listen()
        optimizers.before_each_step(stepping)
    if COLLECTIVE in units:
        collectives.before_each_collective(lambda: stops.reach(COLLECTIVE, next(begun)))


class _FaultStops:
    def __init__(self, link: AgentLink, every: list[Fault]) -> None:
        self._link, self._folder = link, os.path.join(os.getcwd(), "")
        self._own = {fault.milestone: fault for fault in every if fault.rank == link.rank}
        self._ahead = {*self._own, *(fault.milestone for fault in every if fault.kind == faults.PREEMPT)}
        self.answers: dict[Milestone, SimpleQueue[bool]] = {one: SimpleQueue() for one in self._ahead}

    def reach(self, unit: str, number: int) -> None:
        link, here = self._link, (unit, number)
        if not (self._ahead and link.in_rank):
            return
        if here not in self._ahead:
            return link.send(Passing(link.rank, unit, number)) if self._own else None
        self._ahead.remove(here)
        # On a GPU, autograd's own thread begins DDP's all-reduces.
        stack = stacks.programs_part(stack_of(sys._current_frames().get(link.main_thread)))
        frames = [stacks.frame(*one[:3])._replace(file=one.file.removeprefix(self._folder)) for one in stack]
        link.send(AtFault(link.rank, unit, number, frames))
        if self.answers[here].get():
            _carry_out(self._own[here])


def _carry_out(fault: Fault) -> None:
    """Does the rank's part. A preemption comes from outside, so it is the driver's."""
    if fault.kind == faults.KILL:
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault.kind == faults.RAISE:
        raise RuntimeError(f"{faults.RAISED}{fault}")
    elif fault.kind in (faults.HANG, faults.SLOW):
        end = time.monotonic() + (fault.seconds or float("inf"))
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _LONGEST_SLEEP))
