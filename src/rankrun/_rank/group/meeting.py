"""Finds where the ranks of any launcher meet to form torch's group, and over which interface they then talk.

rankrun's driver settles both ahead of its ranks. Under srun or mpirun the ranks must do that themselves.
"""

import contextlib
import os
import socket
from typing import Any

import torch.distributed as dist

from rankrun._base.errors import UsageError
from rankrun._environ import master, network
from rankrun._environ.job_variables import interface_variables
from rankrun._environ.placement import Placement
from rankrun._rank.shims.tcp_store import make_store

_DEFAULT_PORT = 29500


def arrange(placement: Placement, init_method: str | None) -> dict[str, Any]:
    """Returns the keywords that tell init_process_group where to meet."""
    if init_method is not None and not init_method.startswith(("tcp://", "file://", "env://")):
        raise UsageError(f"init_method must be tcp://HOST:PORT, file:///PATH or env://, not {init_method!r}.")
    if placement.launcher == "rankrun":
        return {"init_method": init_method or "env://"}  # the driver has chosen the interfaces
    if init_method or placement.launcher == "torchrun":
        store = next(dist.rendezvous(init_method or "env://", placement.rank, placement.world_size))[0]
    elif placement.world_size == 1:
        return {"store": dist.HashStore()}
    else:
        store = _open_store(placement)
    # torchrun keeps its store, and the keys in it, from one attempt to the next.
    store = dist.PrefixStore(f"rankrun-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if placement.node_count != 1 and (interface := _interface(store, placement)):
        for name, value in interface_variables(interface).items():
            os.environ.setdefault(name, value)
    return {"store": store}


def store_at(place: dict[str, Any], placement: Placement) -> Any:
    """Returns the store that init_process_group would use, given these keywords."""
    if "store" in place:
        return place["store"]
    store = next(dist.rendezvous(place["init_method"], placement.rank, placement.world_size))[0]
    store.set_timeout(dist.default_pg_timeout)
    return dist.PrefixStore("default_pg", store)


def _open_store(placement: Placement) -> Any:
    """Opens a store at the address that the variables give, or else at one that rank 0 picks and offers."""
    host, port, first = placement.master_addr, placement.master_port, placement.rank == 0
    timeout = dist.default_pg_timeout
    listener = None
    if host and (port or not ("PMI_RANK" in os.environ or "PMIX_RANK" in os.environ)):
        port = port or _DEFAULT_PORT
        if first and host == network.LOOPBACK:
            # If the port is taken torch explains, or shares the store that the program has there.
            with contextlib.suppress(OSError):
                listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    else:
        alone = placement.node_count == 1
        if first:
            listener = socket.create_server((network.LOOPBACK, 0)) if alone else network.listen_everywhere()
        offer = _offer(listener, alone) if listener else None
        offer = master.exchange(placement, os.environ, offer, timeout.total_seconds())
        port, addresses = _read_offer(offer)
        host = network.LOOPBACK if _is_here(addresses) else network.probe(addresses, port)[1]
        if not host:
            raise ConnectionError(
                f"rank {placement.rank} cannot connect to rank 0 at port {port} of {', '.join(addresses)}. "
                "Check the routes and the firewall between the nodes."
            )
    fd = listener.detach() if listener else None
    options = {"host_name": host, "port": port, "world_size": placement.world_size, "is_master": first}
    return make_store(dist.TCPStore, **options, timeout=timeout, multi_tenant=True, master_listen_fd=fd)


def _interface(store: Any, placement: Placement) -> str:
    """Returns the interface toward the address at which another machine reached rank 0's, if one did.

    Left to itself gloo uses the address of the machine's name, which is often a loopback one.
    """
    with contextlib.ExitStack() as stack:
        if placement.rank == 0:
            store.set("offer", _offer(stack.enter_context(network.listen_everywhere()), alone=False))
        port, addresses = _read_offer(store.get("offer").decode())
        if placement.local_rank == 0 and (found := network.probe(addresses, port)[1]):
            store.compare_set("answered", "", found)
        if store.add("probed", 1) == placement.world_size:
            store.set("chosen", store.get("answered") if store.check(["answered"]) else "")
        chosen = store.get("chosen").decode()
    return network.interface_of(network.source_toward(chosen)) if chosen else ""


def _offer(listener: socket.socket, alone: bool) -> str:
    addresses = [network.LOOPBACK] if alone else network.own_addresses()
    return master.offer_of(listener.getsockname()[1], *addresses)


def _read_offer(text: str) -> tuple[int, list[str]]:
    port, *addresses = text.split()
    return int(port), addresses


def _is_here(addresses: list[str]) -> bool:
    return set(addresses) <= set(network.interfaces())
