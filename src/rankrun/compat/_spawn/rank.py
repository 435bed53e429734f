"""Runs in the processes of `spawn`."""

import os
from typing import NamedTuple

from rankrun._rank.link import AgentLink
from rankrun._wire.codec import ASIDE, message
from rankrun.compat._spawn import handing


@message(ASIDE)
class AwaitsCall(NamedTuple):
    pid: int
    address: str


@message(ASIDE)
class AllHaveCalls(NamedTuple):
    """No rank begins sooner, so that a function's failure never lands inside the start."""


def serve(link: AgentLink) -> None:
    """Is the rank's entry."""
    with handing.listen() as door:
        link.say(AwaitsCall(os.getpid(), os.fsdecode(door.address)))
        with door.accept() as caller:
            received = handing.receive(caller)
    link.hear()
    function, args, _ = handing.load(*received)
    del received  # a second copy of the arguments
    function(link.rank, *args)
