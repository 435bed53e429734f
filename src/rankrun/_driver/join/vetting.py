"""What one rankrun accepts from another: known messages, of the right shape, about the right ranks."""

import functools
import types
import typing
from collections.abc import Collection
from typing import Any

from rankrun._observers.diagnosis import messages as watch
from rankrun._observers.preemption import messages as preemption
from rankrun._wire import joining
from rankrun._wire import messages as m

FROM_FOLLOWER = (
    *(m.Ready, m.Refused, m.Started, m.Failed, m.Done, m.Joining, m.Stack, m.Exited, m.Signalled, m.Closed),
    *(m.Unwinding, m.Signal, joining.Expired, joining.Dropped),
    *(preemption.Polling, preemption.Warned, preemption.Counted, preemption.Heeded),
    *watch.STATUS_ONLY,
)
# The coordinator's orders that go on to a follower's agent.
FOR_AGENT = (
    m.Stop,
    m.Release,
    m.GetStack,
    m.Signal,
    m.AskUnwinding,
    watch.LookNative,
    preemption.Count,
    preemption.Decision,
    preemption.Halt,
    *watch.STATUS_ONLY,
)


def is_sound(message: m.Message, kinds: tuple[type, ...], ranks: Collection[int] | None = None) -> bool:
    if type(message) not in kinds or not _fits(message, type(message)):
        return False
    return ranks is None or all(part.rank in ranks for part in _with_rank(message))


def _with_rank(value: Any) -> list[Any]:
    if not isinstance(value, tuple | list):
        return []
    own = [value] if getattr(value, "rank", None) is not None else []
    return own + [part for item in value for part in _with_rank(item)]


def _fits(value: object, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(item, parts[1]) for item in value.values())
    if origin is not None:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if hasattr(kind, "_fields"):
        return isinstance(value, tuple) and type(value) is kind and all(map(_fits, value, _field_types(kind)))
    return kind is Any or isinstance(value, int | float if kind is float else kind)


@functools.cache
def _field_types(kind: type) -> list[Any]:
    return list(typing.get_type_hints(kind).values())
