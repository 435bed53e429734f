"""Declares what a kept agent is told by each command that it is to serve."""

from typing import NamedTuple

from rankrun._wire.codec import ASIDE, message


class Login(NamedTuple):
    """What an agent would know if a remote driver had just started it."""

    env: dict[str, str]
    address: str
    interface: str
    gpus: int


@message(ASIDE)
class Attach(NamedTuple):
    """Opens a visit. With it come standard input, and a pipe to close after the job."""

    keep_warm: float
    login: Login | None = None
