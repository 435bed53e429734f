"""Shows what a template's imports do that Python has no hook for, or none that can be removed again.

It changes the class of `os.environ` while the template imports, to see which variables are read. It wraps
`ctypes._dlopen` for good, to see a native library being opened in the template or in a rank.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.13"


def note_variables(read: dict[str, None]) -> Callable[[], None]:
    """Adds each name that is asked of os.environ to `read`, until the function that it returns is called."""
    plain = type(os.environ)

    class NotingEnviron(plain):  # type: ignore[valid-type,misc]
        def __getitem__(self, name: str) -> Any:
            read[name] = None
            return super().__getitem__(name)

        def items(self) -> Any:
            """Notes nothing: libraries call this to search for some prefix, not to use each variable."""
            value_of = super().__getitem__
            return {name: value_of(name) for name in self}.items()

    def stop() -> None:
        os.environ.__class__ = plain

    os.environ.__class__ = NotingEnviron
    return stop


def on_dlopen(callback: Callable[[], None]) -> None:
    """Calls back before ctypes opens any library."""
    plain = vars(ctypes)["_dlopen"]

    def dlopen(*args: Any, **options: Any) -> Any:
        callback()
        return plain(*args, **options)

    vars(ctypes)["_dlopen"] = dlopen
