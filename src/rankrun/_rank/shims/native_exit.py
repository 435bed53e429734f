"""Takes one library's handlers out of those that the C library runs at exit, and leaves all the others.

C has no call for that. torch has 4,500, which are its static objects' destructors, and they take longer than
a short job. This reads and writes glibc's private list of handlers. With any other C library, or a list that
does not look as expected, it finds none, and all of them run.
"""

import ctypes
import os
from bisect import bisect
from functools import cache
from typing import NamedTuple

from rankrun._base import kernel, proc

APPLIES_TO = "glibc 2.36"

_CXA = 4  # the kind of handler that __cxa_atexit registers. The kind of an unused place is 0


class _Handler(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("kind", "function", "argument", "library")]


class _Block(ctypes.Structure):
    _fields_ = [("next", ctypes.c_size_t), ("used", ctypes.c_size_t), ("handlers", _Handler * 32)]


class _Mapping(NamedTuple):
    start: int
    end: int
    is_data: bool
    file: str


def handlers_of(prefix: str) -> list[range]:
    """Returns where the handlers are of the libraries whose file name starts with `prefix`.

    The answer also holds in a fork, for as long as those libraries stay loaded.
    """
    chosen = [one for one in _mappings() if os.path.basename(one.file).startswith(prefix)]
    edges = [edge for one in chosen for edge in (one.start, one.end)]
    spans: list[range] = []
    head = _list_head() if chosen else None
    address = head.value if head is not None else 0
    while address:
        block = _Block.from_address(address)
        for handler in block.handlers[: block.used]:
            if handler.kind == _CXA and bisect(edges, handler.library) % 2:
                start = ctypes.addressof(handler)
                end = start + ctypes.sizeof(handler)
                spans.append(range(spans.pop().start if spans and spans[-1].stop == start else start, end))
        address = block.next
    return spans


def drop(handlers: list[range]) -> None:
    """Marks the places of these handlers as unused."""
    for span in handlers:
        ctypes.memset(span.start, 0, len(span))


@cache
def _list_head() -> ctypes.c_size_t | None:
    """Finds the variable that points to the newest block, by a handler that is registered for the purpose."""
    libc = kernel.libc
    if not hasattr(libc, "gnu_get_libc_version"):
        return None
    owner = ctypes.c_size_t()
    libc["__cxa_atexit"](libc.getpid, None, ctypes.byref(owner))
    try:
        data = [one for one in _mappings() if one.is_data]
        starts = [one.start for one in data]

        def is_newest_block(address: int) -> bool:
            if address < starts[0] or address + ctypes.sizeof(_Block) > data[bisect(starts, address) - 1].end:
                return False
            block = _Block.from_address(address)
            if not 0 < block.used <= len(block.handlers):
                return False
            last = block.handlers[block.used - 1]
            return bool(last.kind == _CXA and last.library == ctypes.addressof(owner))

        own = (one for one in data if os.path.basename(one.file).startswith(("libc.so", "libc-")))
        places = (place for one in own for place in range(one.start, one.end, ctypes.sizeof(owner)))
        found = [word for word in map(ctypes.c_size_t.from_address, places) if is_newest_block(word.value)]
        return found[0] if len(found) == 1 else None
    finally:
        libc["__cxa_finalize"](ctypes.byref(owner))


def _mappings() -> list[_Mapping]:
    mappings = []
    for line in proc.read("self/maps").splitlines():
        span, access, _, _, _, *file = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split(b"-"))
        mappings.append(_Mapping(start, end, access == b"rw-p", os.fsdecode(b"".join(file))))
    return mappings
