"""Runs in one rank: joins the group that the fields describe, and calls the program's main function."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankrun._environ.placement import Placement, current
from rankrun._rank.group import meeting
from rankrun.compat._fairseq.fields import Fields
from rankrun.compat._fairseq.tasks import under_mpi


def join(fields: Fields, method: str | None) -> int:
    if dist.is_initialized():
        warnings.warn("The process group exists already, and is left as it is.", stacklevel=3)
    else:
        backend = fields.get("distributed_backend", "nccl")
        if backend == "nccl" and not (_on_gpu(fields) and dist.is_nccl_available()):
            backend = "gloo"
        place = _meeting(fields, method)
        dist.init_process_group(backend, rank=fields.rank, world_size=fields.world_size, **place)
    rank = int(dist.get_rank())
    fields.take_rank(rank)
    logging.getLogger().setLevel(logging.WARNING if rank else logging.INFO)
    return rank


def run(cfg: Any, main: Callable[..., object], kwargs: dict[str, Any], method: str | None) -> None:
    fields = Fields(cfg)
    if _on_gpu(fields):
        torch.cuda.set_device(fields.device)
    join(fields, method)
    if after_init := kwargs.pop("after_distributed_init_fn", None):
        cfg = after_init(cfg)
    main(cfg, **kwargs)
    if dist.is_initialized():
        dist.barrier()  # rank 0 hosts the store, so it must not leave early


def _on_gpu(fields: Fields) -> bool:
    return bool(fields.gpus and torch.cuda.is_available())


def _meeting(fields: Fields, method: str | None) -> dict[str, Any]:
    rank, size = fields.rank, fields.world_size
    if method == "env://":
        around = current()
        if around.launcher in ("rankrun", "torchrun") and (around.rank, around.world_size) == (rank, size):
            return meeting.arrange(around, method)
        stated = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        if not stated and (task := under_mpi(os.environ)):
            return meeting.arrange(dataclasses.replace(task, rank=rank, world_size=size), None)
    # With no local rank to go by, every rank looks for the network that leads to rank 0.
    return meeting.arrange(Placement(rank, size, 0, None, None, None, None, None, None, None), method)
