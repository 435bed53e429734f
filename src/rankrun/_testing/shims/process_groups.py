"""Closes a rank's process groups under its peers, and tells what its main thread waits for.

torch has no call that releases the peers of a rank that leaves a test: destroying a group closes nothing
while anything refers to it, and gloo has no abort. But gloo closes all of a group's connections when a
receive times out, which is undocumented. This also uses `ProcessGroup._get_backend`, and knows by name the
functions in which ranks form a group. Nothing here imports torch.
"""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

from rankrun._rank import threads
from rankrun._rank.shims import c10d
from rankrun._testing.protocol import COLLECTIVE, DEVICE, NEW_GROUP, NOTHING, STORE

APPLIES_TO = "torch 2.6 to 2.13"

_UNUSED_TAG = 0x72616E00
_FORMING = (
    *("init_process_group", "_new_process_group_helper", "_store_based_barrier"),
    *("store_at", "agree_on_backend"),  # of rankrun.init()
)


def close_all() -> None:
    """Makes every peer that waits for this rank fail at once, and this rank's own collectives too.

    NCCL's abort releases only this rank for certain: a peer on its node goes on waiting, until the test's
    caller stops the job.
    """
    for group in _groups():
        with suppress(Exception):  # a group may lack either backend, or be broken already
            _close_gloo(group)
        with suppress(Exception):
            if "nccl" in sys.modules["torch.distributed"].get_backend(group):
                group.abort()


def default_group() -> Any:
    return next(iter(_groups()), None)


def operations(group: Any) -> int:
    """Counts those that this rank has begun in the group, where torch tells."""
    return c10d.operations_begun().get(getattr(group, "group_name", ""), 0)


def in_step() -> bool:
    """Tells whether a collective that all ranks call now comes out right."""
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    mark = torch.tensor([_UNUSED_TAG], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    try:
        dist.all_reduce(mark, async_op=True).wait(timedelta(seconds=1))
    except RuntimeError:
        return False
    return bool(mark.item() == _UNUSED_TAG * dist.get_world_size())


def waiting_for(frame: FrameType | None, store_port: int) -> tuple[str, object]:
    """Returns what the main thread, in this frame, may be waiting for, and a mark of that very wait."""
    in_collective = frame is not None and "/torch/distributed/" in frame.f_code.co_filename
    while frame is not None and frame.f_code.co_name not in _FORMING:
        frame = frame.f_back
    if frame:
        return NEW_GROUP, c10d.operations_begun()
    with suppress(OSError):  # the kernel does not tell
        main = threads.main()
        if threads.awaited_port(main) == store_port:
            return STORE, main.switches
    return COLLECTIVE if in_collective else DEVICE if _has_nccl() else NOTHING, c10d.operations_begun()


def _has_nccl() -> bool:
    with suppress(Exception):  # a group may be destroyed meanwhile
        return any("nccl" in sys.modules["torch.distributed"].get_backend(group) for group in _groups())
    return False


def _groups() -> list[Any]:
    world = getattr(sys.modules.get(c10d.MODULE), "_world", None)
    return list(world.pg_map) if world else []


def _close_gloo(group: Any) -> None:
    torch = sys.modules["torch"]
    backend = group._get_backend(torch.device("cpu"))
    if backend.name() != "gloo":
        return
    # Each interface has connections of its own, and the tag chooses among them.
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + interfaces):
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
