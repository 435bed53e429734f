"""What a rank with a fault ahead of it and the driver say to each other."""

from typing import NamedTuple

from rankrun._model.frame import Frame
from rankrun._wire.codec import DOWN, UP, message


@message(UP, crosses=True)
class Passing(NamedTuple):
    """The rank begins this step or collective. It tells of each, since it may end without a last word."""

    rank: int
    unit: str
    number: int


@message(UP, crosses=True)
class AtFault(NamedTuple):
    """The rank has come to a fault's step or collective, and waits for Proceed."""

    rank: int
    unit: str
    number: int
    frames: list[Frame]  # the program's, outermost first


@message(DOWN, crosses=True)
class Proceed(NamedTuple):
    rank: int
    unit: str
    number: int
    fires: bool  # the rank's own fault, on the way
