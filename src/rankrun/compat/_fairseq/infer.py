"""Fills in the fields that say how this process meets the others."""

import atexit
import functools
import os
import warnings

from rankrun._agent.resources import reserve_port
from rankrun._base.errors import UsageError
from rankrun._environ.job_variables import number
from rankrun.compat._fairseq.fields import Fields, Mismatch
from rankrun.compat._fairseq.node_map import NODE_MAP, own_index, read_node_map
from rankrun.compat._fairseq.tasks import Task, launched

_MAP_PORT, _TORCH_PORT = 10000, 29500


def infer(fields: Fields, force: bool) -> None:
    fields.complete()
    if fields.method is not None or fields.general("tpu"):
        return
    if fields.get("pipeline_model_parallel"):
        raise UsageError("pipeline_model_parallel is not supported. Keep fairseq's own start-up for it.")
    task = launched(os.environ)
    method: str | None
    if task and (task.size > 1 or fields.world_size > 1 or force):
        method = _meeting_place(fields, task)
        _take_place(fields, task, may_spawn=True)
    elif fields.world_size > 1 or force:
        method = _without_launcher(fields, force)
    else:
        return
    fields.set(distributed_init_method=method)


def follow_launcher(fields: Fields) -> None:
    """Makes each task one rank, unless the user has set both a method and a world size."""
    if fields.method is not None and fields.world_size > 1:
        return
    task = launched(os.environ)
    if task and (fields.method is None or task.size > 1):
        method = fields.method or _meeting_place(fields, task)
        _take_place(fields, task, may_spawn=False)
        fields.set(distributed_init_method=method)


def _take_place(fields: Fields, task: Task, *, may_spawn: bool) -> None:
    gpus, asked = fields.gpus, fields.world_size
    if may_spawn and task.launcher == "slurm" and task.size == task.node_count:
        each = gpus or max(asked // task.size, 1)
        _check_size(asked, task.size * each, default=asked if gpus else 1)
        fields.set(distributed_rank=task.rank * each, distributed_world_size=task.size * each)
        fields.set(distributed_num_procs=each)
        return
    if task.launcher == "slurm":
        _check_size(asked, task.size, default=gpus)
    device = task.local_rank if task.local_rank is not None else task.rank if gpus else 0
    fields.set(distributed_rank=task.rank, distributed_world_size=task.size, distributed_no_spawn=True)
    fields.set(device_id=device % gpus if gpus else device)


def _check_size(asked: int, given: int, default: int) -> None:
    if asked not in (1, default, given):
        raise Mismatch(
            f"distributed_world_size is {asked}, and Slurm's tasks make {given} ranks. "
            "Change the count of tasks, or leave the world size at its default."
        )


def _meeting_place(fields: Fields, task: Task) -> str:
    env = os.environ
    if task.launcher == "torchrun" and env.get("MASTER_ADDR") and env.get("MASTER_PORT"):
        return "env://"
    if hosts := read_node_map():
        return _at_mapped_master(fields, hosts)
    host = task.host or env.get("MASTER_ADDR")
    port = fields.port or _stated_port() or task.port
    if not (host and port) and task.launcher == "mpi" and ("PMIX_RANK" in env or "PMI_FD" in env):
        return "env://"  # distributed_init has rank 0 send its address through mpirun
    if not host and task.node_count != 1 and task.size > 1:
        raise UsageError(
            f"this is rank {task.rank} of {task.size}, and nothing names the host of rank 0. "
            f"Set MASTER_ADDR for every rank, or write {NODE_MAP}."
        )
    return _tcp(host or "localhost", port or _TORCH_PORT)


def _without_launcher(fields: Fields, force: bool) -> str | None:
    gpus, size = fields.gpus, fields.world_size
    hosts = read_node_map() if size > max(gpus, 1) else []
    if len(hosts) > 1:
        if size % len(hosts) or (gpus and size // len(hosts) > gpus):
            raise Mismatch(
                f"distributed_world_size is {size}, which the {len(hosts)} nodes of {NODE_MAP} cannot share "
                "evenly. Correct one or the other."
            )
        each = size // len(hosts)
        fields.set(distributed_rank=own_index(hosts) * each, distributed_num_procs=each)
        return _at_mapped_master(fields, hosts)
    if fields.port and not force:
        warnings.warn(
            f"distributed_port is {fields.port} but no launcher started this process, so the run is not "
            f"distributed. Leave the port out to spawn {size} ranks here.",
            stacklevel=4,
        )
        return None
    if gpus and size > gpus:
        raise Mismatch(f"distributed_world_size is {size}, and this machine has {gpus} GPUs. Lower it.")
    fields.set(distributed_num_procs=size)
    return _tcp("localhost", fields.port or _reserved_port(os.getpid()))


def _at_mapped_master(fields: Fields, hosts: list[str]) -> str:
    port = fields.port or _stated_port() or _MAP_PORT
    os.environ.update(MASTER_ADDR=hosts[0], MASTER_PORT=str(port))
    return _tcp(hosts[0], port)


def _stated_port() -> int | None:
    return number(os.environ, "MASTER_PORT", 0, 65535) if os.environ.get("MASTER_PORT") else None


def _tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@functools.cache
def _reserved_port(pid: int) -> int:
    """Holds a free port until this process ends. The pid gives a forked child one of its own."""
    holder = reserve_port("127.0.0.1", 0)
    atexit.register(holder.close)
    return int(holder.getsockname()[1])
