"""What the driver asks of the ranks' samples, and their answers."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message

RUNNING, LOADING, WAITING = "running", "loading", "waiting"


class Spent(NamedTuple):
    """The time that a rank's main thread was seen at one place."""

    where: str  # file:line, the innermost of the program's own, relative to the job's folder if it is in that
    doing: str
    inside: str  # the same for a library other than torch, if the line was in one
    evaluates: bool  # gradients were off, there or elsewhere in a long step
    is_occasional: bool  # its line comes only every few steps, or the step took much longer than most
    seconds: float


@message(DOWN, crosses=True)
class AskProfile(NamedTuple):
    """Asks each rank for its Profile."""

    closely: bool = False  # until the next, it is to take several times the usual samples


@message(UP, crosses=True)
class Profile(NamedTuple):
    """What a rank did since its last one."""

    rank: int
    places: list[Spent]
    samples: int = 0
    step: int = 0  # how many have ended in all
    step_seconds: float = 0.0  # the mean of those that ended meanwhile
    beats: int = 0  # steps meanwhile, or collectives in a program without an optimizer
    role: str | None = None  # equal on ranks that should take equally long; None if there are no such
    spinning: float = 0.0  # of the time that the main thread wanted a core, the share in which it only waited
    gpu_memory: int | None = None
    is_last: bool = False  # it was not asked for
    # The agent adds these.
    queued: float = 0.0  # the share of the time in which the main thread was kept from a core
    cpu: float | None = None
    memory: int | None = None


@message(DOWN, crosses=True)
class AskLoaderLine(NamedTuple):
    """Asks where the workers of a rank's DataLoaders mostly are."""

    rank: int


@message(UP, crosses=True)
class LoaderLine(NamedTuple):
    rank: int
    where: str  # empty if they are nowhere in the program's own code


def pause_for(ranks: int) -> float:
    """Gives the least seconds before each question, so that the answers take little of the driver's time."""
    return max(1.0, ranks / 500)
