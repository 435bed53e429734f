"""Tells whether a native library may read a variable, which no spy can see it do: it must hold the name."""

import functools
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
_SMALL, _SYMBOLS = 1 << 20, 64 << 10  # bytes; the names that a library links to come first
_SHORT = 8  # a name below this length turns up in other words by chance


def loaded() -> set[str]:
    return set(proc.libraries("self"))


def loaded_since(before: set[str]) -> list[str]:
    """Lists the new native libraries, unless they are only what the standard library's extensions link to."""
    new = loaded() - before
    others = sorted(file for file in new if "/lib-dynload/" not in file)
    is_linked = len(others) < len(new) and not any(re.search(_EXTENSION, file) for file in others)
    return [] if is_linked else others


@functools.cache
def mentions(file: str, variable: str) -> bool:
    """Searches only the file's constants, which are a hundredth of a library with GPU code."""
    name = variable.encode(errors="surrogateescape")
    prefix, _, rest = name.partition(b"_")
    try:
        with (
            open(file, "rb") as stream,
            mmap.mmap(stream.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as data,
        ):
            start, end = _constants(data)
            # Rust ends no string with a zero. Some libraries put a name together from a prefix and the rest.
            whole = name if len(name) >= _SHORT else name + b"\0"
            is_composed = bool(rest) and _has_word(data, prefix + b"_\0", start, end)
            return _has_word(data, whole, start, end) or (is_composed and data.find(rest, start, end) >= 0)
    except (OSError, ValueError, struct.error):
        return True


def small_and_reads(file: str, variables: Sequence[str]) -> str:
    """Returns one of these that a small library names, if it calls getenv at all.

    A large one, such as torch's or NCCL's, names a rank's variables for when a group is made.
    """
    with suppress(OSError), open(file, "rb") as stream:
        if os.fstat(stream.fileno()).st_size < _SMALL and b"getenv\0" in stream.read(_SYMBOLS):
            return next((name for name in variables if mentions(file, name)), "")
    return ""


def _has_word(data: mmap.mmap, word: bytes, start: int, end: int) -> bool:
    while (start := data.find(word, start, end)) >= 0:
        if len(word) > _SHORT or not re.match(rb"\w", data[start - 1 : start]):
            return True
        start += 1
    return False


def _constants(data: mmap.mmap) -> tuple[int, int]:
    offset, count, of_names = _HEADER.unpack_from(data)
    sections = [_SECTION.unpack_from(data, offset + _SECTION.size * index) for index in range(count)]
    for name, start, size in sections:
        at = sections[of_names][1] + name
        if data[at : at + 8] == b".rodata\0":
            return start, start + size
    return (0, 0) if sections else (0, len(data))
