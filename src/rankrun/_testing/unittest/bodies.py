"""Lets a rank find a test's *body*: the function that the decorator has replaced.

A method is pickled by its name, and on a rank that name leads to the decorator's wrapper again.
"""

import sys
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from rankrun._testing.shims import unittest_state

_BODY = "_rankrun_body"


def attach(wrapper: Callable[..., Any], body: Callable[..., Any]) -> None:
    """Notes the body on its wrapper. Decorators further out pass that on, if they use functools.wraps."""
    setattr(wrapper, _BODY, body)


def is_wrapped(function: object) -> bool:
    return hasattr(function, _BODY)


def body_of(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    body: Callable[..., Any] = getattr(wrapper, _BODY)
    return body


def case_of(args: Sequence[Any]) -> unittest.TestCase | None:
    """Returns `self` from the arguments of a test's call, if it is a TestCase."""
    return args[0] if args and isinstance(args[0], unittest.TestCase) else None


def travelling(body: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Returns what to pickle for a body: its name if it has one, so that it gets its module's globals."""
    owner = type(args[0]) if args else object
    if owner.__module__ == "__main__" or owner.__module__ not in sys.modules:
        return body
    # parameterized gives each case a name of its own.
    for name in (getattr(body, "__name__", ""), unittest_state.method_name(case_of(args))):
        function, depth = getattr(owner, name, None), 0
        while function is not None and is_wrapped(function):
            function, depth = body_of(function), depth + 1
            if function is body:
                return _Named(owner, name, depth)
    return body


class _Named:
    """Pickles as the function that lies so many of these decorators below a class's method."""

    def __init__(self, owner: type, name: str, depth: int) -> None:
        self._place = owner, name, depth

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, self._place


def _find(owner: type, name: str, depth: int) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(owner, name)
    for _ in range(depth):
        function = body_of(function)
    return function
