"""The messages that open a line and keep it open. A driver starts its agent before it loads any others."""

from typing import NamedTuple

from rankrun._wire.codec import message


@message
class Hello(NamedTuple):
    version: str
    host: str
    python: str  # major.minor
    address: str = ""  # at which the other nodes reach this one
    interface: str = ""  # that has this address
    gpus: int = 0
    cpus: int = 1
    hash_seed: int = 1  # the same for as long as the agent lives, so that a kept template still fits


@message
class Beat(NamedTuple):
    """A sign of life, promising another well within the lease."""

    lease: float
    suspending: bool = False  # the scheduler is about to stop this agent, for any length of time
