"""The messages that open a line and keep it open. A driver starts its agent before it loads any others."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message


@message(UP)
class Hello(NamedTuple):
    version: str
    host: str
    python: str  # major.minor
    address: str = ""  # at which the other nodes reach this one
    interface: str = ""  # that has this address
    gpus: int = 0
    cpus: int = 1
    hash_seed: int = 1  # the same for as long as the agent lives, so that a kept template still fits
    protocol: str = ""  # last and optional, so that the Hello of any other protocol can still be read


@message(DOWN | UP, crosses=True)
class Beat(NamedTuple):
    """A sign of life, promising another well within the lease."""

    lease: float
    suspending: bool = False  # the scheduler is about to stop this agent, for any length of time
