"""Declares the messages by which a transport finds the network that its nodes share. They come before Hello.

transport   Survey              Reach             Settle
agent                Addresses         Reached              Hello
"""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message


@message(DOWN)
class Survey(NamedTuple):
    peer: str  # the address of a node that is in the job already
    others: list[str]  # the names of some of its nodes


@message(UP)
class Addresses(NamedTuple):
    host: str
    addresses: list[str]  # likeliest first
    port: int  # at which this agent lets a probe connect


@message(DOWN)
class Reach(NamedTuple):
    addresses: list[str]
    port: int


@message(UP)
class Reached(NamedTuple):
    """The two ends of the connection that was made. Both are empty if none was."""

    own: str
    theirs: str


@message(DOWN)
class Settle(NamedTuple):
    address: str
    hub: bool  # later nodes will probe this one
