"""Settles whether this rankrun coordinates the job or is a relay for another, and where they meet."""

import errno
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rankrun._base.errors import StartError
from rankrun._driver.context import JobContext
from rankrun._driver.join.coordinator import JoinedNodes, listen
from rankrun._driver.join.relay import Relay
from rankrun._driver.observing import Runner
from rankrun._driver.restarts import RestartLoop
from rankrun._driver.spec import Outcome
from rankrun._environ import network
from rankrun._model.plan import Plan, Rendezvous
from rankrun._records.run_id import new_run_id

_Done = Callable[[Outcome], object]


class Role(NamedTuple):
    plan: Plan  # with the rendezvous's blanks filled in
    runner: Callable[[JobContext, _Done], Runner]
    listener: socket.socket | None  # the coordinator's, already open


def choose_role(plan: Plan) -> Role:
    rendezvous = plan.rendezvous
    assert rendezvous
    listener = _open_port(rendezvous)
    hosts = [rendezvous.host or ""]
    if rendezvous.host is None:
        rendezvous, hosts = _through_launcher(rendezvous, listener, plan.join_limit)
    plan = plan._replace(rendezvous=rendezvous)
    if listener is None:
        return Role(plan, partial(Relay, hosts=hosts), None)
    return Role(
        plan, lambda context, done: RestartLoop(context, done, JoinedNodes(context, listener)), listener
    )


def _open_port(rendezvous: Rendezvous) -> socket.socket | None:
    if rendezvous.leads is False:
        return None
    if rendezvous.leads is None and not network.interface_for(rendezvous.host or ""):
        return None
    try:
        return listen(rendezvous)
    except OSError as error:
        if rendezvous.leads is None and error.errno == errno.EADDRINUSE:
            return None  # another node of this job is on this machine, and came first
        raise StartError(
            f"cannot open port {rendezvous.port} for the other nodes ({error.strerror}). "
            "Give every node another with --master-port or --rdzv-endpoint."
        ) from None


def _through_launcher(
    rendezvous: Rendezvous, listener: socket.socket | None, seconds: float
) -> tuple[Rendezvous, list[str]]:
    """An MPI launcher names no master, but it can carry a few words from its first task to the rest."""
    from rankrun._environ import master
    from rankrun._environ.placement import current

    here = os.uname().nodename[:64]
    offer = None
    if listener:
        offer = master.offer_of(listener.getsockname()[1], new_run_id(), here, *network.own_addresses())
    try:
        port, name, host, *addresses = master.exchange(current(), os.environ, offer, seconds).split()
    except TimeoutError as error:
        raise StartError(str(error)) from None
    hosts = [network.LOOPBACK] if host == here else addresses
    return rendezvous._replace(host=host, port=int(port), name=name), hosts
