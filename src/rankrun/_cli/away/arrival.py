"""Is the program of the rank that takes a project to a host. It tells the caller what it finds there."""

import os
import sys

from rankrun._base import install
from rankrun._cli.away.messages import Landed, Landing
from rankrun._rank.link import AgentLink
from rankrun._records import holds, registry
from rankrun._wire.codec import encode


def handover_id(key: str) -> str:
    """Names the hold that lasts from this rank to the end of the command that follows it."""
    return f"{key}-call"


def land(link: AgentLink) -> None:
    folder = os.getcwd()
    if slot := holds.slot_of(folder):
        holds.hold(slot, registry.entry_for(handover_id(os.environ["RANKRUN_RUN_ID"]), "call", "", None))
    words = list(link.program.args)
    link.say(Landed(), encode(Landing(sys.executable, install.PACKAGE, folder, words, dict(os.environ))))
