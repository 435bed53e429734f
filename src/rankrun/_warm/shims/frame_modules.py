"""Spares a template's imports the search that `inspect.getmodule` makes for the module of a frame.

It resolves the real path of every loaded module. torch asks for each operator that it defines in Python,
which is a twentieth of its import. So this replaces the function for a while, and looks at the frame's
globals first.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"


@contextmanager
def found_quickly() -> Iterator[None]:
    import inspect

    plain = inspect.getmodule

    def getmodule(object: Any, _filename: Any = None) -> Any:
        if type(object) is FrameType and object.f_globals.get("__file__") == object.f_code.co_filename:
            module = sys.modules.get(object.f_globals.get("__name__", ""))
            if type(module) is type(sys) and vars(module) is object.f_globals:
                return module
        return plain(object, _filename)

    inspect.getmodule = getmodule
    try:
        yield
    finally:
        if inspect.getmodule is getmodule:
            inspect.getmodule = plain
