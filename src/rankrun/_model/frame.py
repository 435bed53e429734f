"""The parts of a stack. They stand apart from stacks.py, whose imports would slow every agent's start."""

from typing import NamedTuple

STARTERS = ("run_program", "run_rank")  # beyond these of rankrun's lie the boot file or the template


class Frame(NamedTuple):
    file: str
    line: int  # 0 for a native frame
    function: str
    source: str


class Companion(NamedTuple):
    """Another thread of a rank, or a process that the rank started."""

    kind: str  # thread, child process or DataLoader worker
    name: str
    pid: int  # 0 for a thread
    frames: list[Frame]
    tie: str = ""  # awaited: the main thread waits for it; lingers: only the rank's exit does
    origin: list[Frame] | None = None  # the stack that started it, where that is known
