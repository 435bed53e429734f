"""What a Python behind a wrapper says to its agent, besides a rank's own messages.

    it joins a group   Knock, and hears RunProgram    then as any rank, and at its exit Parting and Done
    it only fails      Knock, Failed

The agent closes the connection to refuse it.
"""

from typing import NamedTuple

from rankrun._base.version import __version__
from rankrun._wire import rank_messages
from rankrun._wire.codec import ASIDE, digest, message


@message(ASIDE)
class Knock(NamedTuple):
    build: str  # that Python may have a rankrun of its own
    joins: bool


@message(ASIDE)
class Parting(NamedTuple):
    """What follows is true of the rank only if no other Python follows this one."""


def build() -> str:
    return f"{__version__} {digest(rank_messages.__name__)}"
