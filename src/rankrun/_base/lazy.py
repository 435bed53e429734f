"""Speeds up the imports that rankrun puts off until they are needed, often in a process that has torch."""

import contextlib
import gc
import sys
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


if sys.version_info >= (3, 15):

    def keep_own_imports_eager() -> None:
        """Exempts rankrun from PYTHON_LAZY_IMPORTS=all. To import a module is what declares its messages."""
        users = sys.get_lazy_imports_filter()

        def may_wait(importer: str | None, *rest: object) -> bool:
            return str(importer).partition(".")[0] != "rankrun" and (not users or users(importer, *rest))

        sys.set_lazy_imports_filter(may_wait)
