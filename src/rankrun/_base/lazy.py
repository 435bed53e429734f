"""Speeds up the imports that rankrun puts off until they are needed, often in a process that has torch."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector.

    Imports make no garbage, yet can set off a full collection, which takes 0.15 s once torch is loaded.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
