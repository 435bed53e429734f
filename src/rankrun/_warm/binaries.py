"""Tells whether a native library may read a variable, which no spy can see it do: it must hold the name."""

import mmap
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress

from rankrun._base import proc

# Of a 64-bit ELF file: where its sections are listed, how many, and which has their names; then a section.
_HEADER = struct.Struct("=40xQ12xHH")
_SECTION = struct.Struct("=I20xQQ24x")
_EXTENSION = r"-packages/|\.(cpython-[^/]*|abi3)\.so$"
_SMALL = 1 << 20  # bytes
_UNREADABLE = (OSError, ValueError, IndexError, struct.error)
_SHORT = 8  # a name below this length turns up in other words by chance

# What `mentions` has found. A scout hands it to its template, and so spares each rank the search.
searched: dict[tuple[str, str], bool] = {}


def loaded() -> set[str]:
    return set(proc.libraries("self"))


def loaded_since(before: set[str]) -> list[str]:
    """Lists the new native libraries, unless they are only what the standard library's extensions link to."""
    new = loaded() - before
    others = sorted(file for file in new if "/lib-dynload/" not in file)
    is_linked = len(others) < len(new) and not any(re.search(_EXTENSION, file) for file in others)
    return [] if is_linked else others


def mentions(file: str, variable: str) -> bool:
    if (file, variable) not in searched:
        searched[file, variable] = _search(file, variable)
    return searched[file, variable]


def _search(file: str, variable: str) -> bool:
    """Searches only the file's constants, which are a hundredth of a library with GPU code."""
    name = variable.encode(errors="surrogateescape")
    prefix, _, rest = name.partition(b"_")
    try:
        with _mapped(file) as data:
            start, end = _section(data, b".rodata")
            # Rust ends no string with a zero. Some libraries put a name together from a prefix and the rest.
            whole = name if len(name) >= _SHORT else name + b"\0"
            is_composed = bool(rest) and _has_word(data, prefix + b"_\0", start, end)
            return _has_word(data, whole, start, end) or (is_composed and data.find(rest, start, end) >= 0)
    except _UNREADABLE:
        return True


def _calls_getenv(file: str) -> bool:
    try:
        with _mapped(file) as data:
            return data.find(b"getenv\0", *_section(data, b".dynstr")) >= 0
    except _UNREADABLE:
        return True


def small_and_reads(file: str, variables: Sequence[str]) -> str:
    """Returns one of these that a small library names, if it reads variables at all.

    A large one, such as torch's or NCCL's, names a rank's variables for when a group is made.
    """
    with suppress(OSError):
        if os.path.getsize(file) < _SMALL and _calls_getenv(file):
            return next((name for name in variables if mentions(file, name)), "")
    return ""


def _mapped(file: str) -> mmap.mmap:
    with open(file, "rb") as stream:
        return mmap.mmap(stream.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)


def _has_word(data: mmap.mmap, word: bytes, start: int, end: int) -> bool:
    while (start := data.find(word, start, end)) >= 0:
        if len(word) > _SHORT or not re.match(rb"\w", data[start - 1 : start]):
            return True
        start += 1
    return False


def _section(data: mmap.mmap, wanted: bytes) -> tuple[int, int]:
    offset, count, of_names = _HEADER.unpack_from(data)
    sections = [_SECTION.unpack_from(data, offset + _SECTION.size * index) for index in range(count)]
    for name, start, size in sections:
        at = sections[of_names][1] + name
        if data[at : at + len(wanted) + 1] == wanted + b"\0":
            return start, start + size
    return (0, 0) if sections else (0, len(data))
