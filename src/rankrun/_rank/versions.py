"""Tells the driver which Python and torch a node's ranks have, which need not be the driver's own."""

import os
import sys

from rankrun._rank.link import AgentLink
from rankrun._wire.rank_messages import Installed


def tell(link: AgentLink) -> None:
    if link.variables.get("LOCAL_RANK", "0") == "0":
        link.send(Installed(link.rank, sys.version.partition(" ")[0], _torch()))


def _torch() -> str | None:
    """Imports nothing, and leaves no trace in the import system's caches."""
    if version := getattr(sys.modules.get("torch"), "__dict__", {}).get("__version__"):
        return str(version)
    for folder in sys.path:
        try:
            with open(os.path.join(folder, "torch", "version.py"), "rb") as file:
                lines = [line for line in file if line.startswith(b"__version__")]
        except (OSError, TypeError, ValueError):
            continue
        return lines[0].partition(b"=")[2].decode("latin-1").strip().strip("'\"") if lines else None
    return None
