"""Finds where this process stands in its job, under any launcher or none: rankrun.current()."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._environ import ancestry, slurm
from rankrun._environ.gpus import visible_gpus
from rankrun._environ.job_variables import contradiction, first_set, number, show
from rankrun._environ.launchers import Convention, innermost, told_node

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    """One rank's place in its job.

    rankrun, torchrun and srun state the whole layout. Other launchers leave out `local_size`, `node_rank`
    or `node_count`. These are then worked out on the assumption that all nodes have as many ranks as this
    one, and are None where this rank's own numbers rule that out.
    """

    rank: int
    world_size: int
    local_rank: int
    local_size: int | None
    node_rank: int | None
    node_count: int | None
    device: int | None
    """An index among the visible GPUs; None when there is none."""
    master_addr: str | None
    master_port: int | None
    launcher: str | None
    """Such as "rankrun", "torchrun", "slurm", "openmpi" or "mpich"; None for a plain process."""


class _Position(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int | None
    node_rank: int | None
    node_count: int | None
    master_addr: str | None = None
    master_port: int | None = None


def current() -> Placement:
    """Returns this process's place in its job: rank 0 of 1 when no launcher started it. Contacts nobody."""
    return placement_from(os.environ, ancestry.ancestors())


def placement_from(env: Mapping[str, str], ancestors: Iterable[ancestry.Ancestor] = ()) -> Placement:
    """Finds the place of a process with `env`. With no `ancestors`, launchers nest in their usual order."""
    ancestors, again = itertools.tee(ancestors)
    row = innermost(env, ancestors)
    launcher = row.launcher if row else None
    if row is None:
        position = _Position(0, 1, 0, 1, 0, 1)
    elif launcher == "slurm" and (step := slurm.step(env)):
        position = _from_step(step)
    elif launcher == "sagemaker":
        position = _from_sagemaker(env)
    else:
        position = _from_convention(env, row)
        node = told_node(row, env, again)
        if node is not None and node < (position.node_count or position.world_size):
            position = position._replace(node_rank=node)
    address, port = _stated_master(env, launcher)
    return Placement(
        *position[:6],
        device=_device(env, position.local_rank),
        master_addr=address or (_LOOPBACK if position.node_count == 1 else position.master_addr),
        master_port=port or position.master_port,
        launcher=launcher,
    )


def _from_step(step: slurm.SlurmStep) -> _Position:
    local = step.local_rank, len(step.node_ranks)
    nodes = step.node_index, len(step.hosts)
    return _Position(step.rank, sum(step.tasks), *local, *nodes, step.master_host, step.master_port)


def _from_sagemaker(env: Mapping[str, str]) -> _Position:
    import json  # Nothing else on the start-up path needs it.

    try:
        hosts = json.loads(env["SM_HOSTS"])
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
        raise UsageError(f'{show(env, "SM_HOSTS")} must be a JSON list, such as ["algo-1", "algo-2"].')
    if env["SM_CURRENT_HOST"] not in hosts:
        raise contradiction(env, "this host is not in the list", "SM_CURRENT_HOST", "SM_HOSTS")
    rank = hosts.index(env["SM_CURRENT_HOST"])
    return _Position(rank, len(hosts), 0, 1, rank, len(hosts), hosts[0])


def _from_convention(env: Mapping[str, str], row: Convention) -> _Position:
    def read(name: str, lowest: int) -> int | None:
        return number(env, name, lowest) if name and env.get(name) else None

    size_name = first_set(env, row.world_size, "WORLD_SIZE")
    if size_name is None:
        raise UsageError(
            f"{show(env, row.rank)} makes this process a rank, but {row.world_size} does not say of how "
            f"many. Set {row.world_size} to the number of ranks, or unset {row.rank}."
        )
    rank, world_size = number(env, row.rank), number(env, size_name, 1)
    local_rank, local_size = read(row.local_rank, 0), read(row.local_size, 1)
    node_rank, node_count = read(row.node_rank, 0), read(row.node_count, 1)
    for index, index_name, size, name in (
        (rank, row.rank, world_size, size_name),
        (local_rank, row.local_rank, local_size, row.local_size),
        (local_rank, row.local_rank, world_size, size_name),
        (node_rank, row.node_rank, node_count, row.node_count),
    ):
        if index is not None and size is not None and index >= size:
            raise contradiction(env, "ranks count from 0 and stay below the size", index_name, name)
    for size, name in ((local_size, row.local_size), (node_count, row.node_count)):
        if size is not None and size > world_size:
            raise contradiction(env, "the job has too few ranks for that", name, size_name)

    if local_size is None and world_size == 1:
        local_size = 1
    elif local_size is None and node_count is not None and world_size % node_count == 0:
        local_size = world_size // node_count
    elif local_size is None and local_rank is None:
        local_size = 1  # Launchers that name no local rank start one process in each pod or machine.
    if local_rank is None:
        local_rank = rank % (local_size or 1)
    if local_size is not None and local_rank >= local_size:
        local_size = None
    even_rank, even_count = _even_nodes(rank, world_size, local_rank, local_size)
    if node_count is None and (node_rank is None or node_rank == even_rank):
        node_count = even_count
    if node_rank is None:
        node_rank = 0 if rank == local_rank else even_rank if node_count == even_count else None
    return _Position(rank, world_size, local_rank, local_size, node_rank, node_count)


def _even_nodes(
    rank: int, world_size: int, local_rank: int, local_size: int | None
) -> tuple[int, int] | tuple[None, None]:
    """Returns the node rank and count if every node is like this one, filled one by one or in turns."""
    if local_size is not None and world_size % local_size == 0:
        nodes = world_size // local_size
        if rank % local_size == local_rank:
            return rank // local_size, nodes
        if rank // nodes == local_rank:
            return rank % nodes, nodes
    return None, None


def _stated_master(env: Mapping[str, str], launcher: str | None) -> tuple[str | None, int | None]:
    if env.get("TORCHELASTIC_RUN_ID") and launcher not in ("rankrun", "torchrun", None):
        return None, None  # These are the outer job's, whose store is using that port.
    prefixes = ("", "PET_") if launcher == "kubeflow" else ("",)
    address = first_set(env, *(prefix + "MASTER_ADDR" for prefix in prefixes))
    port = first_set(env, *(prefix + "MASTER_PORT" for prefix in prefixes))
    return env[address] if address else None, number(env, port, 0, 65535) if port else None


def _device(env: Mapping[str, str], local_rank: int) -> int | None:
    gpus = visible_gpus(env)
    return local_rank % len(gpus) if gpus else None
