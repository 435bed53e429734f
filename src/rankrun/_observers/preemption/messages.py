"""How the ranks agree on the call at which rankrun.preempted() turns true."""

from typing import NamedTuple

from rankrun._wire.codec import message


@message
class Polling(NamedTuple):
    """The rank has made its first call."""

    rank: int


@message
class Warned(NamedTuple):
    """The rank itself got the signal."""

    rank: int
    signal: int


@message
class Count(NamedTuple):
    """Asks how many calls a rank has made. Its next call waits for the Decision."""


@message
class Counted(NamedTuple):
    rank: int
    calls: int


@message
class Decision(NamedTuple):
    call: int  # the first that is true


@message
class Heeded(NamedTuple):
    """A call has been true."""

    rank: int


@message
class Halt(NamedTuple):
    """The SIGTERM that follows is no warning."""

    rank: int
