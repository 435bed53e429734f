"""What the commands ask a job's driver, and what that asks its agents."""

from typing import Any, NamedTuple

from rankrun._wire.codec import ASIDE, DOWN, UP, message


@message(ASIDE)
class AskRanks(NamedTuple):
    """From `rankrun ps`. The answer has the job's state, and a row for each rank."""


@message(ASIDE)
class AskTop(NamedTuple):
    """From `rankrun top`. The answer has those rows with progress and GPUs, and the findings so far."""


@message(ASIDE)
class AskStacks(NamedTuple):
    """From `rankrun stacks`. The answer lists the places at which ranks are."""

    native: bool


@message(ASIDE)
class AskStop(NamedTuple):
    """From `rankrun stop`. After the answer, the connection closes when the ranks are gone."""

    force: bool


@message(ASIDE)
class Answer(NamedTuple):
    """Beats come before it, for as long as ranks are being heard from."""

    data: Any


@message(DOWN, crosses=True)
class GetUsage(NamedTuple):
    """Asks the agents for each rank's Usage."""


@message(UP, crosses=True)
class Usage(NamedTuple):
    """A rank's counters. One that is not running has none."""

    rank: int
    state: str = ""
    processor: float = 0.0  # seconds used so far, its children's included
    memory: int = 0  # resident bytes, likewise
    clock: float = 0.0  # the node's


@message(DOWN, crosses=True)
class GetGpuUse(NamedTuple):
    """Asks for each rank's GpuUse. Its agent first passes this on, and gets HeldGpus."""


@message(UP)
class HeldGpus(NamedTuple):
    """The GPUs on which a rank has started CUDA."""

    uuids: list[str]  # as hexadecimal digits


class GpuReading(NamedTuple):
    """What NVML says of a whole card, whoever uses it."""

    number: int  # as nvidia-smi has it
    busy_percent: int | None
    used_bytes: int | None
    total_bytes: int | None


@message(UP, crosses=True)
class GpuUse(NamedTuple):
    rank: int
    gpus: list[GpuReading]
