"""The dialogue between a rank's debugger and the terminal."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message


@message(DOWN | UP)
class Debugger(NamedTuple):
    """A step in a debugger's dialogue with the terminal.

    From a rank: enter, write, read, step (it will be back), leave or quit.
    To a rank: granted, refused (with the reason, if the rank is to print it), line or end (of input).
    """

    rank: int
    event: str
    text: str = ""
