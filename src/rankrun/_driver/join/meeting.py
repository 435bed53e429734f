"""Settles whether this rankrun coordinates the job or follows another, and where they meet."""

import errno
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rankrun._base.errors import StartError
from rankrun._driver.context import JobContext
from rankrun._driver.join.follower import Follower
from rankrun._driver.join.lobby import Lobby, listen
from rankrun._driver.restarts import RestartLoop
from rankrun._driver.spec import Outcome
from rankrun._environ import network
from rankrun._model.plan import Plan, Rendezvous
from rankrun._records.run_id import new_run_id

if TYPE_CHECKING:
    from rankrun._driver.job import Conductor

_Done = Callable[[Outcome], object]


class Part(NamedTuple):
    plan: Plan  # with the meeting's blanks filled in
    conduct: "Callable[[JobContext, _Done], Conductor]"
    door: socket.socket | None  # the coordinator's, already open


def take_part(plan: Plan) -> Part:
    meeting = plan.rendezvous
    assert meeting
    door = _open_door(meeting)
    hosts = [meeting.host or ""]
    if meeting.host is None:
        meeting, hosts = _through_launcher(meeting, door, plan.patience)
    plan = plan._replace(rendezvous=meeting)
    if door is None:
        return Part(plan, partial(Follower, hosts=hosts), None)
    return Part(plan, lambda context, done: RestartLoop(context, done, Lobby(context, door)), door)


def _open_door(meeting: Rendezvous) -> socket.socket | None:
    if meeting.leads is False:
        return None
    if meeting.leads is None and not any(map(network.interface_of, network.resolve(meeting.host or ""))):
        return None
    try:
        return listen(meeting)
    except OSError as error:
        if meeting.leads is None and error.errno == errno.EADDRINUSE:
            return None  # another node of this job is on this machine, and came first
        raise StartError(
            f"cannot open port {meeting.port} for the other nodes ({error.strerror}). "
            "Give every node another with --master-port or --rdzv-endpoint."
        ) from None


def _through_launcher(
    meeting: Rendezvous, door: socket.socket | None, seconds: float
) -> tuple[Rendezvous, list[str]]:
    """An MPI launcher names no master, but it can carry a few words from its first task to the rest."""
    from rankrun._environ import master
    from rankrun._environ.placement import current

    here = os.uname().nodename[:64]
    offer = None
    if door:
        offer = master.offer_of(door.getsockname()[1], new_run_id(), here, *network.own_addresses())
    try:
        port, name, host, *addresses = master.exchange(current(), os.environ, offer, seconds).split()
    except TimeoutError as error:
        raise StartError(str(error)) from None
    hosts = [network.LOOPBACK] if host == here else addresses
    return meeting._replace(host=host, port=int(port), name=name), hosts
