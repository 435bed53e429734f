"""Tells when torch's default group is made or destroyed.

torch has no hook for that, and gives a new group the name of the old. This wraps the private
`_set_global_rank`, which it calls at both moments.
"""

import sys
from collections.abc import Callable
from typing import Any

APPLIES_TO = "torch 2.6 to 2.16"


def on_change(callback: Callable[[bool], object]) -> None:
    """Calls back on the program's thread, with whether there now is one. torch.distributed must be loaded."""
    native: Any = sys.modules.get("torch._C._distributed_c10d")
    if not (plain := getattr(native, "_set_global_rank", None)):
        return

    def _set_global_rank(rank: int) -> None:
        plain(rank)
        callback(rank >= 0)

    native._set_global_rank = _set_global_rank
