"""The transport for each value of --via."""

import sys

from rankrun._model.options import Options
from rankrun._transport.base import Transport
from rankrun._transport.local import Local
from rankrun._transport.table import TRANSPORTS
from rankrun._wire.loop import Loop


def transport_for(via: str, loop: Loop, hosts: list[str], options: Options, peer: str = "") -> Transport:
    """It is to start one agent for each entry of `hosts`, and calls them by their places in that list.

    `peer` is the address of a node that the job has already, and that these must reach. Raises UsageError.
    """
    traits = TRANSPORTS[via]
    if traits.is_local and options.keep_warm and sys.platform == "linux":
        from rankrun._transport.daemon import DaemonTransport

        return DaemonTransport(loop, options)
    if traits.is_local:
        return Local(loop, options)
    file, _, name = traits.builder.partition(".")
    module = __import__(f"rankrun._transport.{file}", fromlist=[name])
    transport: Transport = getattr(module, name)(loop, hosts, options, peer)
    return transport
