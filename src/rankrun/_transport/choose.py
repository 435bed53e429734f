"""The transport for each value of --via."""

import sys

from rankrun._plan.options import Options
from rankrun._transport.base import Transport
from rankrun._transport.local import Local
from rankrun._wire.loop import Loop


def transport_for(via: str, loop: Loop, hosts: list[str], options: Options) -> Transport:
    """It is to start one agent for each entry of `hosts`, and calls them by their places in that list."""
    return Local(loop, options.python or sys.executable)
