"""Reads from bytecode whether a handler only cleans up, or deals with its exception.

Python records that one error arose while another was handled, but not whether that was in a `finally` or in
an `except` that meant to recover. This follows the handler's jumps to its ends, and so relies on the names
of the instructions that begin and end one.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"

_RAISES = ("RERAISE", "RAISE_VARARGS")
_RECOVERS = ("POP_EXCEPT", "RETURN_VALUE", "RETURN_CONST")
_MATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_NAMES = ("LOAD_ATTR", "LOAD_METHOD", *_GLOBALS)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class HandlerStep:
    """An instruction in a handler, from a frame's `f_lasti` or a traceback's `tb_lasti`."""

    def __init__(self, code: CodeType, offset: int) -> None:
        self._all = list(dis.get_instructions(code))
        self._index_at = {one.offset: index for index, one in enumerate(self._all)}
        # The offset may be that of a cache behind the instruction.
        self._index = self._index_at[max((at for at in self._index_at if at <= offset), default=0)]

    @property
    def calls_exit(self) -> bool:
        """Whether it is the call of a `with` statement's `__exit__`."""
        return self._all[self._index].opname == "WITH_EXCEPT_START"

    @property
    def raises(self) -> bool:
        """Whether it is that of a `raise` or an `assert`."""
        return self._all[self._index].opname == "RAISE_VARARGS"

    @property
    def is_in_finally(self) -> bool:
        for start in self._handlers():
            if self._index in (reached := set(self._reach(start, _ends))):
                is_bare = self._all[start].opname == "POP_TOP"
                return not (is_bare or any(self._all[index].opname in _MATCHES for index in reached))
        return False

    @property
    def cannot_recover(self) -> bool:
        """Whether every way on from here leaves the handler with an error, or exits."""
        ends = [at for at in self._reach(self._index, _ends_or_exits) if _ends_or_exits(self._all[at])]
        return bool(ends) and not any(
            self._all[at].opname in _RECOVERS or self._exits_well(at) for at in ends
        )

    def _exits_well(self, index: int) -> bool:
        """Whether an `exit` is given 0 or nothing, so that its handler has dealt with the error."""
        given = next((one for one in self._all[index + 1 :] if one.opname != "PUSH_NULL"), None)
        if self._all[index].argval != "exit" or not given:
            return False
        return "CALL" in given.opname or (given.opname in _CONSTANTS and not given.argval)

    def _handlers(self) -> list[int]:
        if sys.version_info >= (3, 11):
            return [index + 1 for index, one in enumerate(self._all) if one.opname == "PUSH_EXC_INFO"]
        else:
            return [self._index_at[one.argval] for one in self._all if one.opname == "SETUP_FINALLY"]

    def _reach(self, start: int, is_end: Callable[[dis.Instruction], bool]) -> Iterator[int]:
        """Yields what can run from here to the handler's ends, if nothing else goes wrong."""
        ahead, seen = [start], set()
        while ahead:
            index = ahead.pop()
            if index in seen or index == len(self._all):
                continue
            seen.add(index)
            yield index
            one = self._all[index]
            if is_end(one):
                continue
            if one.opcode in dis.hasjrel + dis.hasjabs and not one.opname.startswith("SETUP_"):
                ahead.append(self._index_at[one.argval])
            if one.opname not in _ALWAYS_JUMPS:
                ahead.append(index + 1)


def guards(frame: FrameType) -> list[list[str]]:
    """Lists each `try` and `with` around a frame's instruction: for a `with`, the globals on its line."""
    code = frame.f_code
    instructions = list(dis.get_instructions(code))
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    found = []
    for start in _handlers_around(code, frame.f_lasti):
        first = next(one for one in instructions if one.offset >= start and one.opname != "PUSH_EXC_INFO")
        its_line = (one for one in instructions if line_at[one.offset] == line_at[first.offset])
        names = [one.argval for one in its_line if one.opname in _GLOBALS]
        found.append(names if first.opname == "WITH_EXCEPT_START" else [])
    return found


def _handlers_around(code: CodeType, offset: int) -> Iterator[int]:
    bytecode: Any = dis.Bytecode(code)
    if sys.version_info >= (3, 11):
        starts = {one.offset for one in bytecode if one.opname == "PUSH_EXC_INFO"}  # others only tidy up
        while entry := next(
            (one for one in bytecode.exception_entries if one.start <= offset < one.end), None
        ):
            offset = entry.target
            if offset in starts:
                yield offset
    else:
        blocks = (one for one in bytecode if one.opname.startswith("SETUP_") and one.argval)
        yield from (one.argval for one in blocks if one.offset <= offset < one.argval)


def reads_its_arguments(method: CodeType) -> bool:
    """Whether it uses any but `self`."""
    has_star = bool(method.co_flags & 0x04)
    names = set(method.co_varnames[1 : method.co_argcount + has_star])
    loads = (one.argval for one in dis.get_instructions(method) if "LOAD_FAST" in one.opname)
    return any(names.intersection(load if isinstance(load, tuple) else [load]) for load in loads)


def _ends(one: dis.Instruction) -> bool:
    return one.opname in _RAISES + _RECOVERS


def _ends_or_exits(one: dis.Instruction) -> bool:
    return _ends(one) or (one.opname in _NAMES and one.argval == "exit")
