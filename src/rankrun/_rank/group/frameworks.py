"""Starts JAX or Paddle for a rank, from the variables that `--framework` gave it."""

import importlib.util
import os

from rankrun._base.errors import UsageError
from rankrun._environ.placement import Placement
from rankrun._rank.store import await_listener

_NO_PROXY = "no_grpc_proxy"


def start(name: str, placement: Placement) -> None:
    """Starts the framework of this name, unless it has been started already."""
    if name not in _STARTERS:
        return  # TensorFlow starts with the program's own strategy, which reads TF_CONFIG
    starter, package = _STARTERS[name]
    if not importlib.util.find_spec(name):
        raise UsageError(f"the job's framework is {name}, which is missing here. Install {package}.")
    starter(placement)


def _jax(placement: Placement) -> None:
    import jax

    if jax.distributed.is_initialized():
        return
    if any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        # gRPC would ask the proxy even for a loopback address, and wait there.
        direct = os.environ.get(_NO_PROXY) or os.environ.get("no_proxy")
        os.environ[_NO_PROXY] = ",".join(filter(None, [direct, placement.master_addr]))
    # A lone rank drives all of its node's devices, as is usual with JAX.
    shared = placement.local_size != 1
    chosen = shared and placement.device is not None and "JAX_LOCAL_DEVICE_IDS" not in os.environ
    _await_rank_0(placement)
    jax.distributed.initialize(
        num_processes=placement.world_size,
        process_id=placement.rank,
        local_device_ids=[placement.device] if chosen else None,
        cluster_detection_method="deactivate",  # it would find the scheduler's ranks, not this job's
    )


def _paddle(placement: Placement) -> None:
    import paddle.distributed as dist

    if placement.world_size > 1 and not dist.is_initialized():
        _await_rank_0(placement)
        dist.init_parallel_env()


def _await_rank_0(placement: Placement) -> None:
    """Waits until rank 0 listens. A client that comes too early sleeps: JAX's for 1 s, Paddle's for 3."""
    if placement.rank != 0 and placement.master_addr and placement.master_port:
        await_listener((placement.master_addr, placement.master_port), 10)


_STARTERS = {"jax": (_jax, "jax"), "paddle": (_paddle, "paddlepaddle")}
