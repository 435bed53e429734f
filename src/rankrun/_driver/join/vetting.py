"""What rankruns check of each other: that they were started alike, and that each message may cross."""

import functools
import os
import socket
import types
import typing
from collections.abc import Collection, Iterable
from typing import Any

from rankrun._base.version import __version__
from rankrun._driver.context import JobContext
from rankrun._driver.link import Link
from rankrun._driver.observing import Observer
from rankrun._environ import network
from rankrun._wire import joining, messages
from rankrun._wire.channel import Channel
from rankrun._wire.codec import Message, digest, route_of


def setup_of(context: JobContext) -> str:
    """The options that all nodes must share, as one would type them."""
    least, most, framework = context.plan.least, context.plan.most, context.options.framework
    nodes = str(most) if least == most else f"{least}:{most}"
    words = f"--nnodes {nodes}" + (f" --framework {framework}" if framework != "torch" else "")
    words += "".join(f" --inject {fault}" for fault in sorted(context.options.inject))
    return words + " --no-insight" * (not context.spec.has_insight)


def protocol_of(observers: Iterable[Observer]) -> str:
    observed = (observer.parts().messages for observer in observers)
    return messages.protocol() + digest(joining.__name__, *observed)


def candidate_of(context: JobContext, sock: socket.socket) -> joining.Candidate:
    """What this node says of itself on a connection to the coordinator."""
    rendezvous, step = context.plan.rendezvous, ""
    assert rendezvous
    if "SLURM_TASK_PID" in context.environ:
        from rankrun._driver.join.advice import own_step

        step = own_step(context.environ)
    return joining.Candidate(
        __version__,
        rendezvous.name,
        setup_of(context),
        rendezvous.node_rank,
        os.uname().nodename,
        context.plan.world_size,
        context.options.local_addr or network.plain(sock.getsockname()[0]),
        protocol_of(context.spec.observers),
        step,
    )


def link_over(sock: socket.socket, context: JobContext, host: str, direction: int) -> Link:
    """Takes the socket, and accepts from it only what may cross in that direction, with no payload."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    link = Link(context.loop, host, context.options.node_timeout, is_relay=True)
    link.attach(
        Channel(context.loop, sock.detach(), payloads=False), lambda _: link.lose("its rankrun ended.")
    )
    link.vet = functools.partial(is_sound, direction=direction)
    return link


def is_sound(message: Message, direction: int, ranks: Collection[int] | None = None) -> bool:
    """Whether it may cross in that direction, has the right shape, and is about none but these ranks."""
    route = route_of(message)
    if not (route.crosses and route.direction & direction and _fits(message, type(message))):
        return False
    return ranks is None or all(part.rank in ranks for part in _with_rank(message))


def _with_rank(value: Any) -> list[Any]:
    if not isinstance(value, tuple | list):
        return []
    own = [value] if getattr(value, "rank", None) is not None else []
    return own + [part for item in value if type(item) is not str for part in _with_rank(item)]


def _fits(value: object, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, parts[1]) for item in value.values())
    if parts == (str,):  # every rank of a job may send a hundred names
        return isinstance(value, list) and set(map(type, value)) <= {str}
    if origin is not None:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if hasattr(kind, "_fields"):
        return isinstance(value, tuple) and type(value) is kind and all(map(_fits, value, _field_types(kind)))
    return kind is Any or isinstance(value, int | float if kind is float else kind)


@functools.cache
def _field_types(kind: type) -> list[Any]:
    return list(typing.get_type_hints(kind).values())
