"""Starts a rank's process group: `rankrun.init()`, which the front doors also call for a function or a test.

It works under any launcher, or none. `meeting` finds the store at which the ranks meet, `backend` chooses
between gloo and nccl, and `frameworks` starts JAX or Paddle in place of torch.
"""

import dataclasses
import importlib.util
import os

from rankrun._environ.placement import Placement, current
from rankrun._rank.exit.groups import made_here
from rankrun._rank.group.backend import agree_on_backend, select_gpu
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d
from rankrun._rank.store import group_makers, meet

_OTHER_FRAMEWORKS = ("jax", "paddle", "tensorflow")

_kept: list[object] = []


def init(backend: str = "auto", *, init_method: str | None = None) -> Placement:
    """Select this rank's device and start torch's default process group, under any launcher or none.

    `backend` is a backend's name, or on all ranks "auto": nccl if each has a GPU of its own, else gloo.
    `init_method` is a tcp:// or file:// address to meet at, in place of the launcher's. Calling it again
    does nothing, and so does "auto" where torch is not installed. In a job of another --framework it
    starts that instead.
    """
    placement = current()
    if (framework := os.environ.get("RANKRUN_FRAMEWORK")) in _OTHER_FRAMEWORKS:
        from rankrun._rank.group import frameworks

        frameworks.start(framework, placement)
        return placement
    if backend == "auto" and not importlib.util.find_spec("torch"):
        return placement
    import torch.distributed as dist

    from rankrun._rank.group import meeting

    if dist.is_initialized():
        return placement
    device = select_gpu(placement)
    place = meeting.arrange(placement, init_method)
    if backend == "auto":
        place = {"store": meeting.store_at(place, placement)}
        backend = agree_on_backend(place["store"], placement, device)
    dist.init_process_group(backend, rank=placement.rank, world_size=placement.world_size, **place)
    made_here.add(dist.group.WORLD)
    return placement if device is None else dataclasses.replace(placement, device=device)


group_makers.append((init.__name__, __name__))  # it may open the store ahead of torch's own call


def start_group(link: AgentLink, backend: str | None) -> None:
    """Starts an entry function's group, and returns when every rank has it, so that any may leave at once."""
    if backend is None:
        return
    link.all_meet = True
    placement = init(backend)
    if os.environ.get("RANKRUN_FRAMEWORK") in _OTHER_FRAMEWORKS or not importlib.util.find_spec("torch"):
        return
    import torch.distributed as dist

    keep(dist.group.WORLD)
    meet(c10d.default_store(), "joined", placement.world_size)
    if link.rank != 0:
        link.linger = 0


def keep(group: object) -> None:
    """Holds a group until the rank ends.

    If a DDP model held the last reference, freeing the model would join gloo's threads with the GIL held.
    """
    _kept.append(group)
