"""Declares what the doctor asks its testers to try, and what they answer."""

from typing import NamedTuple

from rankrun._wire.codec import ASIDE, message


class Endpoint(NamedTuple):
    node: int  # the rank of its tester
    gpu: int | None  # None for the processor, with gloo


class Trial(NamedTuple):
    """One process group of its own: a GPU alone, the two ends of a link, or everything."""

    ends: list[Endpoint]
    switch: str = ""  # a variable of NCCL's that is set to 1, or several with spaces between


class TrialResult(NamedTuple):
    speed: float = 0.0  # bytes a second in each direction
    error: str = ""
    after: float = 0.0  # seconds until it failed


@message(ASIDE)
class TesterReady(NamedTuple):
    gpus: int  # that torch can use
    model: str
    error: str  # met in counting them


@message(ASIDE)
class TrialRound(NamedTuple):
    """Trials that run at the same time. A round without any ends the job."""

    number: int
    trials: list[Trial]
    limit: float  # seconds for each step of a trial


@message(ASIDE)
class RoundDone(NamedTuple):
    results: list[tuple[int, TrialResult]]  # of this node's ends, each with its trial's place in the round
