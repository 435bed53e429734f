"""Reads the main thread's stack out of the memory of other Pythons: python python_memory.py PID...

A DataLoader's worker or a spawned child has no thread of rankrun's to ask, and a signal could harm it. To
read /proc/PID/mem does not touch it, and needs no privilege in an ancestor. This relies on the layout of
CPython's runtime, frames, code objects and line tables. A process that moves meanwhile may give no stack.

It prints a line of JSON for each Python. It runs as a process of its own, with nothing of rankrun's, since a
read can block for as long as the other process is stuck in the kernel.
"""

import json
import os
import struct
import sys
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

APPLIES_TO = "CPython 3.10 to 3.15"

_MOST_LINKS = 2000  # in a list of threads or of frames, which a torn read could make endless
_LONGEST = 1 << 20
_TRIES = 3
_CHARACTERS = {1: "B", 2: "H", 4: "I"}  # by their width
_DYNAMIC_SYMBOLS, _LOADED = 11, 1  # kinds of ELF section and segment
_WANTED = (b"_PyRuntime", b"Py_Version", b"PyIter_Send")  # the last two came with 3.11 and 3.10

Line = tuple[str, int, str]


class _Offsets(NamedTuple):
    """Where the fields are on a 64-bit machine. A tuple is a path of pointers."""

    threads: tuple[int, ...]  # from the runtime to its main interpreter's newest thread
    frame: tuple[int, ...]  # from a thread to its innermost
    caller: int
    code: int
    position: int
    first_line: int
    file: int  # followed by the function's name
    table: int
    bytecode: int  # 0 where the position is an index and not an address
    ascii_text: int
    other_text: int


_VERSIONS = {
    10: _Offsets((40, 8), (24,), 24, 32, 96, 40, 104, 120, 0, 48, 72),
    11: _Offsets((48, 16), (56, 8), 48, 32, 56, 72, 112, 136, 184, 48, 72),
    12: _Offsets((48, 72), (56, 0), 8, 0, 56, 68, 112, 136, 192, 40, 56),
    13: _Offsets((), (72,), 8, 0, 56, 68, 112, 136, 200, 40, 56),
    14: _Offsets((), (72,), 8, 0, 56, 68, 112, 136, 208, 40, 56),
    15: _Offsets((), (72,), 8, 0, 56, 68, 112, 136, 208, 40, 56),
}
# From 3.13 on, the runtime begins with a table of offsets, since they change within a release.
_FREE_THREADED, _INTERPRETERS, _THREADS = 16, 40, 72
_TAG = 3  # from 3.14 on, the low bits of a frame's references say how they are counted


class _Interpreter:
    def __init__(self, memory: int, symbols: dict[bytes, int]) -> None:
        self._memory, self._runtime = memory, symbols[b"_PyRuntime"]
        minor = 10 * (b"PyIter_Send" in symbols)
        if b"Py_Version" in symbols:
            minor = self._number(symbols[b"Py_Version"]) >> 16 & 0xFF
        self._at = _VERSIONS[minor]
        if not self._at.threads:
            if self._number(self._runtime + _FREE_THREADED):
                raise LookupError("its objects have another layout")
            head, threads = (self._number(self._runtime + at) for at in (_INTERPRETERS, _THREADS))
            self._at = self._at._replace(threads=(head + 8, threads))

    def main_stack(self) -> list[Line]:
        *_, oldest = self._chain(self._follow(self._runtime, self._at.threads), 8)
        frames = self._chain(self._follow(oldest, self._at.frame), self._at.caller)
        return [line for frame in frames if (line := self._line(frame))][::-1]

    def _line(self, frame: int) -> Line | None:
        """Returns None for the frames that only mark a call from C."""
        at = self._at
        code = self._number(frame + at.code) & ~_TAG
        if not code or self._read(self._follow(code, (8, 24)), 5) != b"code\0":  # the name of its type
            return None
        file, function = (self._text(self._number(code + at.file + step)) for step in (0, 8))
        table = self._number(code + at.table)
        entries = self._read(table + 32, self._number(table + 16))
        if at.bytecode:
            index, spans = (self._number(frame + at.position) - code - at.bytecode) // 2, _spans(entries)
        else:
            index, spans = self._number(frame + at.position, "i"), _spans_of_3_10(entries)
        line = self._number(code + at.first_line, "i")
        for length, step in spans:
            if index < 0:
                break
            index, line = index - length, line + step
        return None if file == "<shim>" else (file, line, function)

    def _text(self, address: int) -> str:
        length, state = self._number(address + 16), self._number(address + 32, "B")
        width, start = state >> 2 & 7, self._at.ascii_text if state & 64 else self._at.other_text
        data = self._read(address + start, length * width)
        return "".join(map(chr, struct.unpack(f"{length}{_CHARACTERS[width]}", data)))

    def _chain(self, address: int, link: int) -> Iterator[int]:
        for _ in range(_MOST_LINKS):
            if address:
                yield address
                address = self._number(address + link)

    def _follow(self, address: int, path: tuple[int, ...]) -> int:
        for offset in path:
            address = self._number(address + offset)
        return address

    def _number(self, address: int, form: str = "Q") -> int:
        return int(struct.unpack(form, self._read(address, struct.calcsize(form)))[0])

    def _read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, min(size, _LONGEST), address)


def _spans(table: bytes) -> Iterator[tuple[int, int]]:
    """Yields, for each run of instructions, its length and how far its line is from the one before."""
    for index, byte in enumerate(table):
        if byte & 128:  # only an entry's first byte has this bit
            kind = byte >> 3 & 15
            step = _signed(table, index + 1) if kind in (13, 14) else kind - 10 if kind in (11, 12) else 0
            yield (byte & 7) + 1, step


def _signed(table: bytes, start: int) -> int:
    value = 0
    for count, byte in enumerate(table[start : start + 6]):
        value |= (byte & 63) << 6 * count
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _spans_of_3_10(table: bytes) -> Iterator[tuple[int, int]]:
    return ((size // 2, 0 if step == -128 else step) for size, step in struct.iter_unpack("Bb", table))


def _symbols(pid: int) -> dict[bytes, int]:
    """Finds the runtime in the program, or in the libpython that it has loaded."""
    program = os.readlink(f"/proc/{pid}/exe")
    with open(f"/proc/{pid}/maps", "rb") as maps:
        rows = [os.fsdecode(row).rstrip("\n").split(maxsplit=5) for row in maps]
    for span, _, offset, device, inode, file in (row for row in rows if len(row) == 6):
        if not int(offset, 16) and (file == program or os.path.basename(file).startswith("libpython3.")):
            path = f"/proc/{pid}/exe" if file == program else f"/proc/{pid}/root{file}"
            if b"_PyRuntime" in (found := _exports(_paths.setdefault((device, inode), path))):
                return {name: int(span.partition("-")[0], 16) + place for name, place in found.items()}
    return {}


_paths: dict[tuple[str, str], str] = {}  # one for each file, so that it is read only once


@cache
def _exports(path: str) -> dict[bytes, int]:
    """Returns how far from an ELF file's first byte in memory the wanted symbols are."""
    with open(path, "rb") as file:

        def read(start: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, start)

        magic, segments, sections, segment_count, count = struct.unpack("5s27xQQ8xH2xH2x", read(0, 64))
        if magic != b"\x7fELF\2":
            return {}
        listed = struct.iter_unpack("I12xQ32x", read(segments, 56 * segment_count))
        base = min(address for kind, address in listed if kind == _LOADED)
        headers = list(struct.iter_unpack("4xI16xQQI20x", read(sections, 64 * count)))
        _, start, size, link = [header for header in headers if header[0] == _DYNAMIC_SYMBOLS][0]  # noqa: RUF015
        names, table = read(*headers[link][1:3]), read(start, size)
    wanted = {names.find(name + b"\0"): name for name in _WANTED}
    entries = struct.iter_unpack("I2xHQ8x", table)
    return {wanted[name]: place - base for name, defined, place in entries if defined and name in wanted}


def stack_in(pid: int) -> list[Line]:
    """Returns the frames, outermost first, or none unless this is a Python that can be read."""
    for _ in range(_TRIES):
        try:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                return _Interpreter(memory.fileno(), _symbols(pid)).main_stack()
        except (OSError, LookupError, ValueError, OverflowError, struct.error):
            continue
    return []


if __name__ == "__main__":
    for number in map(int, sys.argv[1:]):
        if stack := stack_in(number):
            print(json.dumps([number, stack]), flush=True)
