"""What Launcher.run and the entry function of its ranks say to each other."""

from typing import NamedTuple

from rankrun._wire.codec import ASIDE, message


@message(ASIDE)
class CallFunction(NamedTuple):
    """Its payload is the pickled function, with its arguments."""

    backend: str | None  # of the process group to start first


@message(ASIDE)
class FunctionReturned(NamedTuple):
    """Its payload is the pickled value."""
