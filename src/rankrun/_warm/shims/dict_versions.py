"""Tells which dicts may have changed, from the `ma_version_tag` that CPython renews at each change of one.

To compare a dict is to write the reference count of all that it holds. In a fork the kernel then copies
those pages, which for large libraries is 100 MB. Reading the tags writes to none of them.
"""

import ctypes
import gc
import sys
from collections.abc import Iterable
from types import MappingProxyType

APPLIES_TO = "CPython 3.10 to 3.12"

# From 3.13 on an object's attributes can change without a new tag for its __dict__.
_HAS_TAGS = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
_WORD = 8
_OFFSET = object.__basicsize__ + _WORD  # after the count of entries
_memory = memoryview((ctypes.c_char * (sys.maxsize // _WORD * _WORD)).from_address(0)).cast("B").cast("Q")


def place_of(container: object) -> int | None:
    """Returns where the tag of a dict or a class's namespace is, if it has one. Keep that alive."""
    if type(container) is MappingProxyType:
        (container,) = gc.get_referents(container)
    return (id(container) + _OFFSET) // _WORD if _HAS_TAGS and isinstance(container, dict) else None


def read(places: Iterable[int]) -> list[int]:
    return list(map(_memory.__getitem__, places))
