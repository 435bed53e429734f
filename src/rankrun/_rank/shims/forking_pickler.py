"""Lets a function's rank choose how multiprocessing pickles what it sends to a process that it spawns.

multiprocessing pickles functions and classes by name, but a worker cannot import those that reached the rank
by value, as from a notebook. This gives ForkingPickler a `reducer_override`, and calls the undocumented
`get_spawning_popen`.
"""

from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"


def reduce_when_spawning(reduce: Callable[[Any, Any], Any]) -> None:
    """Asks `reduce(pickler, item)` first while a process is being spawned. It may return NotImplemented."""

    def reducer_override(pickler: object, item: Any) -> Any:
        return NotImplemented if context.get_spawning_popen() is None else reduce(pickler, item)

    reduction.ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
