"""What `rankrun doctor` runs first, as one rank on each node. It prints one line, and needs no torch."""

import contextlib
import json
import os
import platform
import socket
import time
from importlib import metadata

from rankrun._base.version import __version__
from rankrun._environ import network
from rankrun._environ.gpus import visible_gpus
from rankrun._environ.placement import Placement, current

_REACH_TIME = 8.0


def facts() -> dict[str, str]:
    place = current()
    try:
        torch = metadata.version("torch")
    except metadata.PackageNotFoundError:
        torch = "none"
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
    addresses = [address for address, name in network.interfaces().items() if name == interface]
    return {
        "host": socket.gethostname(),
        "python": platform.python_version(),
        "rankrun": __version__,
        "torch": torch,
        "GPUs": str(len(visible_gpus(os.environ))),
        "address": " ".join([*addresses[:1], interface]),
        "master": f"{place.master_addr} port {place.master_port}",
        "reach": "ok" if _meet(place) else "no",
    }


def report() -> None:
    print("\n" + json.dumps(facts()), flush=True)


def _meet(place: Placement) -> bool:
    """Whether this rank can connect to the job's port, at which rank 0 waits for all the others."""
    assert place.master_addr and place.master_port
    deadline = time.monotonic() + _REACH_TIME
    if place.rank == 0:
        if place.world_size > 1:
            with network.listen_everywhere(place.master_port) as server, contextlib.suppress(TimeoutError):
                server.settimeout(_REACH_TIME)
                for _ in range(place.world_size - 1):
                    server.accept()[0].close()
        return True
    while (left := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((place.master_addr, place.master_port), left).close()
            return True
        except ConnectionRefusedError:
            time.sleep(0.02)  # rank 0 may not listen yet
        except OSError:
            break
    return False
