"""What a job's driver asks its agents and ranks, for `ps` and `top`."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message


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
