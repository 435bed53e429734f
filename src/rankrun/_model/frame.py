"""One frame of a stack. It stands apart from stacks.py, whose imports would slow every agent's start."""

from typing import NamedTuple


class Frame(NamedTuple):
    file: str
    line: int  # 0 for a native frame
    function: str
    source: str
