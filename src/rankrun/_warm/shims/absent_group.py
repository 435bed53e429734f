"""Ends a scout where a function would first notice that it has no process group, as its ranks will.

Every question about groups goes through `_world` in `torch.distributed.distributed_c10d`, which this
replaces.
"""

import sys
from collections.abc import Callable
from typing import Any

from rankrun._rank.shims import c10d

APPLIES_TO = "torch 2.6 to 2.16"


def on_use(callback: Callable[[], object]) -> None:
    class Tripwire:
        def __getattr__(self, name: str) -> Any:
            return callback()

    vars(sys.modules[c10d.MODULE])["_world"] = Tripwire()
