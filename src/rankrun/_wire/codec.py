"""Declares messages, and turns them into JSON and back.

A message is a named tuple, because dataclasses cost an agent 10 ms to import. Its declaration holds all
that the processes on its way need to know, so none of them keeps a list of types:

    direction   DOWN, from the driver towards the ranks; UP, the other way; or ASIDE, between two other ends
    bulk        it may be overtaken, so that output and results delay no order and no heartbeat
    crosses     it may pass between rankruns that joined each other, which share no secret. It must then
                hold no code, pickle, argument or variable, and loses its payload on the way.

Fields travel by position, so both ends compare a `digest` of their declarations first.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

Message = tuple[Any, ...]
_M = TypeVar("_M", bound=type[Message])

ASIDE, DOWN, UP = 0, 1, 2


class Route(NamedTuple):
    direction: int
    bulk: bool = False
    crosses: bool = False


class WireError(Exception):
    """The other end sent something that is not this protocol."""


_TYPES: dict[str, Any] = {}  # messages, and the named tuples inside them
_ROUTES: dict[type, Route] = {}
_NOWHERE = Route(ASIDE)


def message(direction: int, *, bulk: bool = False, crosses: bool = False) -> Callable[[_M], _M]:
    """Lets a named tuple travel, with the named tuples that its fields' types mention."""

    def declare(cls: _M) -> _M:
        for kind in _tuples_in(cls):
            known = _TYPES.setdefault(kind.__name__, kind)
            assert known is kind, f"two messages are called {kind.__name__}"
        _ROUTES[cls] = Route(direction, bulk, crosses)
        return cls

    return declare


def route_of(value: Message) -> Route:
    return _ROUTES.get(type(value), _NOWHERE)


@functools.cache
def digest(*modules: str) -> str:
    """Sums up the messages that these modules declare, which must have been imported.

    The fields' types are left out, since each version of Python spells them in its own way.
    """
    from binascii import crc32  # which no rank needs

    lines = [
        f"{route} {[(kind.__name__, kind._fields) for kind in _tuples_in(cls)]}"
        for cls, route in _ROUTES.items()
        if cls.__module__ in modules
    ]
    return f"{crc32(str(sorted(lines)).encode()):08x}"


def _tuples_in(kind: Any) -> Iterator[Any]:
    is_named = isinstance(kind, type) and hasattr(kind, "_fields")
    if is_named:
        yield kind
    for inner in kind.__annotations__.values() if is_named else getattr(kind, "__args__", ()):
        yield from _tuples_in(inner)


def encode(value: Message) -> bytes:
    # ASCII escapes keep the lone surrogates that stand for undecodable bytes in arguments.
    return json.dumps(_flatten(value), separators=(",", ":")).encode("ascii")


def decode(header: bytes) -> Message:
    try:
        value = _rebuild(json.loads(header))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise WireError(f"unreadable message ({type(error).__name__})") from None
    if not isinstance(value, tuple):
        raise WireError("unreadable message (not a message)")
    return value


def _flatten(value: Any) -> Any:
    """Tags each object by its one key, so that no user's mapping can pass for a message."""
    if hasattr(value, "_fields"):
        return {type(value).__name__: [_flatten(field) for field in value]}
    if isinstance(value, dict):
        return {"": value}
    if isinstance(value, list | tuple):
        return [_flatten(item) for item in value]
    return value


def _rebuild(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebuild(item) if type(item) in (list, dict) else item for item in value]
    if isinstance(value, dict):
        [(name, content)] = value.items()
        return _TYPES[name](*_rebuild(content)) if name else content
    return value
