"""Closes a rank's process groups under its peers, and tells what its main thread waits for.

It relies on `ProcessGroup.abort` for NCCL, and on the folder of torch's distributed code. gloo's part is in
_rank/shims/connections.py. Nothing here imports torch.
"""

import sys
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

from rankrun._rank import threads
from rankrun._rank.shims import c10d, connections
from rankrun._testing.protocol import COLLECTIVE, DEVICE, NEW_GROUP, NOTHING, STORE

APPLIES_TO = "torch 2.6 to 2.14"


def close_all() -> None:
    """Makes every peer that waits for this rank fail at once, and this rank's own collectives too.

    NCCL's abort releases only this rank for certain: a peer on its node goes on waiting, until the test's
    caller stops the job.
    """
    connections.close_gloo()
    for group in connections.groups():
        with suppress(Exception):  # a group may be broken already
            if "nccl" in sys.modules["torch.distributed"].get_backend(group):
                group.abort()


def default_group() -> Any:
    return next(iter(connections.groups()), None)


def operations(group: Any) -> int:
    """Counts those that this rank has begun in the group, where torch tells."""
    return c10d.operations_begun().get(getattr(group, "group_name", ""), 0)


def in_step() -> bool:
    """Tells whether a collective that all ranks call now comes out right."""
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    mark = torch.tensor([connections.UNUSED_TAG], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    try:
        dist.all_reduce(mark, async_op=True).wait(timedelta(seconds=1))
    except RuntimeError:
        return False
    return bool(mark.item() == connections.UNUSED_TAG * dist.get_world_size())


def waiting_for(frame: FrameType | None, store_port: int) -> tuple[str, object]:
    """Returns what the main thread, in this frame, may be waiting for, and a mark of that very wait."""
    in_collective = frame is not None and "/torch/distributed/" in frame.f_code.co_filename
    if connections.is_forming_a_group(frame):
        return NEW_GROUP, c10d.operations_begun()
    with suppress(OSError):  # the kernel does not tell
        main = threads.main()
        if threads.awaited_port(main) == store_port:
            return STORE, main.switches
    return COLLECTIVE if in_collective else DEVICE if _has_nccl() else NOTHING, c10d.operations_begun()


def _has_nccl() -> bool:
    with suppress(Exception):  # a group may be destroyed meanwhile
        return any(
            "nccl" in sys.modules["torch.distributed"].get_backend(group) for group in connections.groups()
        )
    return False
