"""Declares what the driver and a transport expect of each other. Both call a node by its place in `hosts`."""

from contextlib import ExitStack
from typing import NamedTuple, Protocol

from rankrun._model.options import Options
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop

# Why a node is lost that `way_back` has named, if it will never be there again.
NODE_GONE = "it has ended, since it had nothing to fetch or its time was over."


class TransportListener(Protocol):
    def connected(self, node: int, channel: Channel) -> None:
        """Takes the channel at whose other end the node's agent is, or soon will be."""

    def lost(self, node: int, why: str) -> None:
        """Hears that the node's agent did not start, or is gone. `why` is a clause that may end in a cure."""

    def warn(self, text: str) -> None:
        """Tells the user something, while the job goes on."""


class AgentRequest(NamedTuple):
    """Asks a transport for one agent on each entry of `hosts`."""

    loop: Loop
    listener: TransportListener
    hosts: list[str]
    options: Options
    launcher: list[str]  # the words of --cmd, or else the launcher in the transport's row
    peer: str  # the address of a node that the job has already, and that these must reach; or empty
    cleanup: ExitStack  # a connector closes it last, so it can take a builder's temporary files


class Transport(Protocol):
    """Starts, explains and ends the agents of one AgentRequest. It is used from the driver's loop."""

    def start(self) -> None: ...

    def awaiting(self, node: int) -> str:
        """Says in a clause how far a node has come that has not connected yet."""

    def explain(self, node: int) -> None:
        """Finds out why the node's channel has closed, and soon calls the listener's `lost`."""

    def shell(self, node: int) -> list[str]:
        """Gives the words that run one more word as a command on the node, after the job too; or none."""

    def close(self) -> None:
        """Waits briefly for the agents, which end since their channels are closed, and then cancels them."""
