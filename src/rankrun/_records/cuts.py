"""Defines the line that marks where the middle of a long log was left out, for its writer and its readers."""

import re
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_LINE = b"\n[rankrun: %d bytes that the console showed are left out here. --log-dir keeps everything.]\n"
_PATTERN = re.compile(re.escape(_LINE).replace(b"%d", rb"(\d+)"))


class Cut(NamedTuple):
    """Says where in the file the line stands, and how many bytes of output it stands for."""

    offset: int
    left_out: int

    @property
    def line(self) -> bytes:
        return _LINE % self.left_out


def cut_in(file: BinaryIO, offsets: Iterable[int]) -> Cut | None:
    """Finds the file's cut, which is at one of the offsets that its ledger lists, if it has one."""
    for offset in offsets:
        file.seek(offset)
        if found := _PATTERN.match(file.read(2 * len(_LINE))):
            return Cut(offset, int(found[1]))
    return None
