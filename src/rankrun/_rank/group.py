"""Starts torch's process group for a rank."""

import importlib.util
import os
from typing import Any

from rankrun._environ.placement import Placement, current
from rankrun._errors import UsageError
from rankrun._rank.link import Link

# If a DDP model held the last reference, freeing it would join gloo's threads with the GIL held.
_kept: list[Any] = []


def init(backend: str = "auto", *, init_method: str | None = None) -> Placement:
    """Select this rank's device and start torch's default process group, under any launcher or none.

    `backend` is "auto" (nccl with GPUs, else gloo) or a backend's name. `init_method` is a tcp:// or
    file:// address to meet at, in place of the launcher's. Calling it again does nothing, and so does
    "auto" where torch is not installed.
    """
    placement = current()
    if backend == "auto" and not importlib.util.find_spec("torch"):
        return placement
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return placement
    on_gpu = placement.device is not None and torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(placement.device)
    if backend == "auto":
        # NCCL refuses two ranks on one GPU.
        enough = placement.local_size <= torch.cuda.device_count() or placement.launcher != "rankrun"
        backend = "nccl" if on_gpu and enough and dist.is_nccl_available() else "gloo"
    meeting = {"init_method": init_method} if init_method else _meeting_place(placement)
    dist.init_process_group(backend, rank=placement.rank, world_size=placement.world_size, **meeting)
    return placement


def start_group(link: Link, backend: str | None) -> None:
    """For an entry function. Returns when every rank has the group, so that any may leave at once."""
    if backend is None or (backend == "auto" and not importlib.util.find_spec("torch")):
        return
    import torch.distributed as dist

    placement = init(backend)
    _kept.append(dist.group.WORLD)
    store = dist.distributed_c10d._get_default_store()
    if store.add("rankrun/joined", 1) == placement.world_size:
        store.set("rankrun/ready", "")
    store.wait(["rankrun/ready"])
    if link.rank != 0:
        link.linger = 0


def _meeting_place(placement: Placement) -> dict[str, Any]:
    import torch.distributed as dist

    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return {"init_method": "env://"}
    if placement.world_size == 1:
        return {"store": dist.HashStore()}
    raise UsageError("the launcher gave no master address: set MASTER_ADDR and MASTER_PORT")
