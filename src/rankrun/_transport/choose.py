"""The transport for each value of --via."""

import sys

from rankrun._model.options import Options
from rankrun._transport.base import Transport
from rankrun._transport.local import Local
from rankrun._wire.loop import Loop

# Imported on demand, which keeps them off the path of a local job.
_REMOTE = {"ssh": "Ssh", "slurm": "Slurm", "mpi": "Mpi", "queue": "Queue"}


def transport_for(via: str, loop: Loop, hosts: list[str], options: Options, peer: str = "") -> Transport:
    """It is to start one agent for each entry of `hosts`, and calls them by their places in that list.

    `peer` is the address of a node that the job has already, and that these must reach. Raises UsageError.
    """
    if via == "local" and options.keep_warm and sys.platform == "linux":
        from rankrun._transport.daemon import DaemonTransport

        return DaemonTransport(loop, options)
    if via == "local":
        return Local(loop, options)
    module = __import__(f"rankrun._transport.{via}", fromlist=[_REMOTE[via]])
    transport: Transport = getattr(module, _REMOTE[via])(loop, hosts, options, peer)
    return transport
