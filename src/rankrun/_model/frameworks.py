"""Lists what each framework looks for in a rank's environment, beside torchrun's variables."""

import json
from collections.abc import Callable
from typing import NamedTuple

from rankrun._model.ranks import RankSpec, World


class Framework(NamedTuple):
    variables: Callable[[RankSpec, World], dict[str, object]]
    defaults: Callable[[int], dict[str, str]] = lambda gpus: {}  # for a node with so many GPUs
    port_for_each_rank: bool = False


def _paddle(rank_spec: RankSpec, world: World) -> dict[str, object]:
    return {
        **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), rank_spec.rank),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), world.size),
        **dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), rank_spec.local_rank),
        "PADDLE_LOCAL_SIZE": rank_spec.local_size,
        "PADDLE_NNODES": world.node_count,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(world.endpoints),
        "PADDLE_CURRENT_ENDPOINT": world.endpoints[rank_spec.rank],
        "PADDLE_MASTER": f"{world.master_addr}:{world.master_port}",
        "FLAGS_selected_gpus": rank_spec.local_rank,
    }


def _jax(rank_spec: RankSpec, world: World) -> dict[str, object]:
    host = f"[{world.master_addr}]" if ":" in world.master_addr else world.master_addr
    variables: dict[str, object] = {"JAX_COORDINATOR_ADDRESS": f"{host}:{world.master_port}"}
    if host == "127.0.0.1":  # left alone, it listens on every interface
        variables["JAX_COORDINATOR_BIND_ADDRESS"] = variables["JAX_COORDINATOR_ADDRESS"]
    return variables


def _tensorflow(rank_spec: RankSpec, world: World) -> dict[str, object]:
    task = {"type": "worker", "index": rank_spec.rank}
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": list(world.endpoints)}, "task": task})}


def _deepspeed(rank_spec: RankSpec, world: World) -> dict[str, object]:
    return {
        "LOCAL_SIZE": rank_spec.local_size,
        "CROSS_RANK": rank_spec.node_rank,
        "CROSS_SIZE": world.node_count,
    }


FRAMEWORKS = {
    "torch": Framework(lambda rank_spec, world: {}),
    "paddle": Framework(_paddle, lambda gpus: {} if gpus else {"PADDLE_DISTRI_BACKEND": "gloo"}, True),
    "jax": Framework(_jax),
    "tensorflow": Framework(_tensorflow, port_for_each_rank=True),
    "deepspeed": Framework(_deepspeed),
}
