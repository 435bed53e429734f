"""What the driver and a transport expect of each other."""

from typing import Protocol

from rankrun._wire.channel import Channel


class Listener(Protocol):
    def connected(self, node: int, channel: Channel) -> None:
        """The node's agent is at the other end, or soon will be."""

    def lost(self, node: int, why: str) -> None:
        """The node's agent did not start, or is gone. `why` is a clause that may end in a cure."""

    def warn(self, text: str) -> None:
        """The user should know this, but the job goes on."""


class Transport(Protocol):
    """Used from the driver's loop."""

    def start(self, listener: Listener) -> None: ...

    def awaiting(self, node: int) -> str:
        """A clause that says how far a node has come which has not connected yet."""

    def explain(self, node: int) -> None:
        """The node's channel has closed: find out why, and call the listener's `lost` soon."""

    def shell(self, node: int) -> list[str]:
        """The words that run one more word as a command on the node, after the job too. Empty if none do."""

    def close(self) -> None:
        """All channels are closed, which ends the agents. Wait for that briefly, then cancel them."""
