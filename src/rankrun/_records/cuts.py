"""The line that stands where the middle of a log was left out."""

import re
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_LINE = b"\n[rankrun: %d bytes that the console showed are left out here. --log-dir keeps everything.]\n"
_PATTERN = re.compile(re.escape(_LINE).replace(b"%d", rb"(\d+)"))


class Cut(NamedTuple):
    offset: int
    left_out: int

    @property
    def line(self) -> bytes:
        return _LINE % self.left_out


def cut_in(file: BinaryIO, offsets: Iterable[int]) -> Cut | None:
    for offset in offsets:
        file.seek(offset)
        if found := _PATTERN.match(file.read(2 * len(_LINE))):
            return Cut(offset, int(found[1]))
    return None
