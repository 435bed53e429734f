"""What the ranks of a node run in."""

from typing import NamedTuple


class Environment(NamedTuple):
    """A rank's variables, from the weakest source to the strongest."""

    defaults: dict[str, str]
    inherit: str  # how much of the node's own environment counts: all, minimal or none
    forwarded: dict[str, str]
    envfile: str | None
    overrides: dict[str, str]
    gpus: list[int]  # the only ones to show, by their places among those that the above leaves visible
