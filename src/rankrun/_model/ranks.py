"""Describes each rank's place in one attempt, and makes the variables that tell it so."""

from collections.abc import Sequence
from typing import NamedTuple

from rankrun._model.plan import NodeSpec


class World(NamedTuple):
    """What all ranks of an attempt have in common."""

    run_id: str
    attempt: int  # from 0
    max_restarts: int
    size: int
    node_count: int
    master_addr: str
    master_port: int
    endpoints: Sequence[str] = ()  # a host:port for each rank, if the framework needs them


class RankSpec(NamedTuple):
    rank: int
    local_rank: int
    local_size: int
    node_rank: int
    host: str
    gpus: tuple[int, ...] = ()  # those that the user chose on its machine, by local rank


def rank_specs_of(nodes: Sequence[NodeSpec]) -> list[RankSpec]:
    """Gives every rank its place, in rank order. Agents with one node rank share a machine's local ranks."""
    machines: dict[int, list[NodeSpec]] = {}
    for node in nodes:
        machines.setdefault(node.node_rank, []).append(node)
    rank_specs = []
    for node_rank, shares in machines.items():
        places = sorted((rank, node.host) for node in shares for rank in node.ranks)
        chosen = sorted(pair for node in shares for pair in zip(node.ranks, node.gpus, strict=False))
        gpus = tuple(gpu for _, gpu in chosen)
        for local_rank, (rank, host) in enumerate(places):
            rank_specs.append(RankSpec(rank, local_rank, len(places), node_rank, host, gpus))
    return sorted(rank_specs)


def rank_variables(rank_spec: RankSpec, world: World) -> dict[str, str]:
    """Returns torchrun's variables, so that a script written for it runs unchanged."""
    values = {
        "RANK": rank_spec.rank,
        "LOCAL_RANK": rank_spec.local_rank,
        "GROUP_RANK": rank_spec.node_rank,
        "ROLE_RANK": rank_spec.rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": world.size,
        "LOCAL_WORLD_SIZE": rank_spec.local_size,
        "GROUP_WORLD_SIZE": world.node_count,
        "ROLE_WORLD_SIZE": world.size,
        "MASTER_ADDR": world.master_addr,
        "MASTER_PORT": world.master_port,
        "TORCHELASTIC_RUN_ID": world.run_id,
        "TORCHELASTIC_RESTART_COUNT": world.attempt,
        "TORCHELASTIC_MAX_RESTARTS": world.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "RANKRUN_RUN_ID": world.run_id,
    }
    return {name: str(value) for name, value in values.items()}
