"""How ranks tell the driver where, and as who, they meet to make torch's default group."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message


@message(DOWN, crosses=True)
class AskMeeting(NamedTuple):
    """Asks each rank for its Meeting."""


@message(UP, crosses=True)
class Meeting(NamedTuple):
    """A rank's latest. It comes unasked if the program has not taken all of it from rankrun's variables."""

    rank: int
    host: str = ""
    port: int = 0
    number: int = 0  # the rank that it gave torch. Number 0 serves the store
    size: int = 0  # of the world; 0 if it has been to no meeting
    ordinal: int = 0  # among its meetings, from 1
    is_hasty: bool = False  # its time-out is so short that the program may mean to catch it
    is_answer: bool = False  # only that has the rest
    stage: str = ""  # where its main thread is: "store", "group" (the rest of the call) or "collective"
    # Only from a rank that is at the store:
    unanswered: bool = False  # nothing listens at its address
    is_own_address: bool = False  # that is one of its own machine
    has_children: bool = False
