"""The JSON form of messages. They are named tuples, because dataclasses cost an agent 10 ms to import."""

import json
from typing import Any, TypeVar

Message = tuple[Any, ...]
_M = TypeVar("_M", bound=type[Message])
_TYPES: dict[str, Any] = {}


class WireError(Exception):
    """The other end sent something that is not this protocol."""


def message(cls: _M) -> _M:
    """Let a named tuple travel."""
    assert cls.__name__ not in _TYPES, cls.__name__
    _TYPES[cls.__name__] = cls
    return cls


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
    """Tag each object by its one key, so that no user's mapping can pass for a message."""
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
