"""Lets a rank find the function that a decorator has replaced."""

import sys
from collections.abc import Callable
from typing import Any

_BODY = "_rankrun_body"


def attach(wrapper: Callable[..., Any], body: Callable[..., Any]) -> None:
    """Decorators further out pass this on, if they use functools.wraps."""
    setattr(wrapper, _BODY, body)


def is_wrapped(function: object) -> bool:
    return hasattr(function, _BODY)


def body_of(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    body: Callable[..., Any] = getattr(wrapper, _BODY)
    return body


class Named:
    """Pickles as the body of `owner.name`, so that it runs with its module's own globals in a rank."""

    def __init__(self, owner: object, name: str) -> None:
        self._place = owner, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, self._place


def travelling(body: Callable[..., Any], first_argument: object) -> object:
    """What to pickle for the body. One that no name leads to, as under parameterized, goes by value."""
    name = getattr(body, "__name__", "")
    owner = type(first_argument)
    by_name = owner.__module__ != "__main__" and owner.__module__ in sys.modules
    return (
        Named(owner, name) if by_name and getattr(getattr(owner, name, None), _BODY, None) is body else body
    )


def _find(owner: object, name: str) -> Callable[..., Any]:
    return body_of(getattr(owner, name))
