"""For the imports that rankrun puts off until they are needed."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """They make no garbage, yet can set off a full collection, which takes 0.15 s beside torch."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
