"""Reads the faults that a user asks for with --inject, such as kill:rank=1,step=20."""

import math
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds, whole_number
from rankrun._model.option_kinds import one_of

KINDS = KILL, RAISE, HANG, SLOW, PREEMPT = "kill", "raise", "hang", "slow", "preempt"
UNITS = STEP, COLLECTIVE = "step", "collective"
FIRST = {STEP: 0, COLLECTIVE: 1}  # as findings number steps, and reports collectives
VARIABLE = "RANKRUN_INJECT"  # gives the ranks the faults, which they need before their program starts
FIRED, UNFIRED = "injected", "unfired"  # the kind of a finding, and of a cause
RAISED = "injected by rankrun: "  # the start of the error's message

Milestone = tuple[str, int]  # a unit and a number


class Fault(NamedTuple):
    kind: str
    rank: int
    unit: str
    number: int
    seconds: float = 0.0

    @property
    def milestone(self) -> Milestone:
        return self.unit, self.number

    def __str__(self) -> str:
        seconds = f",seconds={self.seconds}".removesuffix(".0") if self.seconds else ""
        return f"{self.kind}:rank={self.rank},{self.unit}={self.number}{seconds}"


def faults_of(given: object, flag: str = "--inject") -> list[Fault]:
    """Reads one text, or a list of them. Raises UsageError."""
    texts = given if isinstance(given, list | tuple) else [given]
    found: dict[tuple[int, Milestone], Fault] = {}
    for fault in (_fault_of(text, flag) for text in texts):
        if other := found.get((fault.rank, fault.milestone)):
            raise UsageError(
                f"{flag} has {other} and {fault}, which meet one rank at once. Move one of them."
            )
        found[fault.rank, fault.milestone] = fault
    return list(found.values())


def check_ranks(texts: Sequence[str], size: int) -> None:
    """Raises UsageError if a fault is for a rank that a job of this size does not have."""
    for fault in faults_of(texts):
        if fault.rank >= size:
            has = "only rank 0" if size == 1 else f"ranks 0 to {size - 1}"
            raise UsageError(f"{fault} cannot be injected, since the job has {has}. Name another rank.")


def is_injected(error: BaseException) -> bool:
    """Whether this rank's error is a `raise`'s, was raised from one, or is a proper exit for a `preempt`."""
    if isinstance(error, SystemExit) and error.code in (None, 0, 128 + signal.SIGTERM):
        return any(fault.kind == PREEMPT for fault in faults_of(os.environ.get(VARIABLE, "").split()))
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    # Of an error in a future's callback, such as a DDP hook's, torch keeps only the words.
    return any(type(one) is RuntimeError and RAISED in str(one) for one in causes)


def _fault_of(text: object, flag: str) -> Fault:
    if not isinstance(text, str) or ":" not in text:
        raise UsageError(f"{flag} takes KIND:rank=R,step=N, as in kill:rank=1,step=20, not {text!r}.")
    kind, _, rest = (part.strip() for part in text.partition(":"))
    one_of(*KINDS).check(f"the kind in {flag} {text}", kind)

    def refusal(why: str) -> UsageError:
        return UsageError(f"{flag} {text} {why}")

    given: dict[str, str] = {}
    for pair in rest.split(",") if rest else ():
        name, _, value = (part.strip() for part in pair.partition("="))
        if ":" in pair:
            raise refusal("has a second colon. Give each fault by itself: repeat the flag, or make a list.")
        one_of("rank", *UNITS, "seconds").check(f"each name in {flag} {text}", name)
        if name in given:
            raise refusal(f"has {name}= twice. Give a fault for each.")
        given[name] = value
    if "rank" not in given:
        raise refusal("names no rank. Add rank=R.")
    if len(units := [unit for unit in UNITS if unit in given]) != 1:
        raise refusal("must say when. Give one of step=N and collective=N.")
    if ("seconds" in given) != (kind == SLOW):
        raise refusal(
            "must say for how long. Add seconds=S." if kind == SLOW else "has seconds=, which is for slow."
        )

    def whole(name: str) -> int:
        least = FIRST.get(name, 0)
        if (number := whole_number(given[name])) is None or number < least:
            raise refusal(f"needs a whole number from {least} for {name}=, not {given[name]!r}.")
        return number

    try:
        seconds = float(given.get("seconds", 0))
    except ValueError:
        seconds = math.nan
    if seconds == math.inf:
        raise refusal("would never go on. Give a number of seconds, or the kind hang.")
    if kind == SLOW and not is_seconds(seconds):
        raise refusal(f"needs a number above 0 for seconds=, not {given['seconds']!r}.")
    return Fault(kind, whole("rank"), units[0], whole(units[0]), seconds)
