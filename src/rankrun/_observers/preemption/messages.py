"""How the ranks agree on the call at which rankrun.preempted() turns true."""

import signal
from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message

WARNINGS = (signal.SIGUSR1, signal.SIGTERM)


@message(UP, crosses=True)
class Polling(NamedTuple):
    """The rank has made its first call."""

    rank: int


@message(UP, crosses=True)
class Warned(NamedTuple):
    """The rank itself got the signal."""

    rank: int
    signal: int


@message(DOWN, crosses=True)
class Count(NamedTuple):
    """Asks how many calls a rank has made. Its next call waits for the Decision."""


@message(UP, crosses=True)
class Counted(NamedTuple):
    rank: int
    calls: int


@message(DOWN, crosses=True)
class Decision(NamedTuple):
    call: int  # the first that is true


@message(UP, crosses=True)
class Heeded(NamedTuple):
    """A call has been true."""

    rank: int


@message(DOWN, crosses=True)
class Halt(NamedTuple):
    """The SIGTERM that follows is no warning."""

    rank: int
