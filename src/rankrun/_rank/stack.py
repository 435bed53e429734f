"""Reads live threads' frames. It imports nothing new, so that all ranks can give their stacks at once."""

import sys
from collections.abc import Iterator
from types import FrameType

from rankrun._model.frame import STARTERS, Companion, Frame
from rankrun._rank.shims import python_workers
from rankrun._rank.shims.python_frames import remembered_line


def stack_of(innermost: FrameType | None) -> list[Frame]:
    """Returns the program's frames, outermost first, without those of whatever started it.

    They have a source line only if it is in memory. The agent reads the rest, once for all its ranks.
    """
    frames: list[Frame] = []
    is_errand = True  # the frames so far are only the standard library's
    for frame in outwards(innermost):
        code = frame.f_code
        if is_errand and is_rankruns(frame) and _serves_program(frame):
            frames.clear()
        is_errand = is_errand and (is_rankruns(frame) or _is_standard(frame))
        if not is_rankruns(frame):
            file, line = code.co_filename, frame.f_lineno or code.co_firstlineno
            frames.append(Frame(file, line, code.co_name, remembered_line(file, line).strip()))
        elif code.co_name in STARTERS:
            break
    return frames[::-1]


def companions_of(main: FrameType | None, others: dict[int, FrameType]) -> list[Companion]:
    """Lists the other threads, and the children that Python has a name for.

    The agent finds the children's frames, and leaves out whoever is beside the point.
    """
    stack = list(outwards(main))
    awaited = python_workers.awaited_in(stack)
    tie = "lingers" if python_workers.is_ending(stack) else "awaited"
    found = []
    for one in python_workers.everyone(awaited):
        frames = [] if one.pid else stack_of(others.get(one.thread))
        if one.native_target:
            frames.append(Frame("", 0, one.native_target, ""))
        kind = "child process" if one.pid else "thread"
        found.append(Companion(kind, one.name, one.pid, frames, tie * one.is_awaited, one.origin))
    return found


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def is_rankruns(frame: FrameType) -> bool:
    return module_of(frame).startswith("rankrun._")


def _is_standard(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in sys.stdlib_module_names


def _serves_program(frame: FrameType) -> bool:
    """Whether this frame of rankrun's was called by the program, whose line then says all that matters."""
    for caller in outwards(frame):
        if not (is_rankruns(caller) or _is_standard(caller)):
            return True
        if caller.f_code.co_name in STARTERS:
            break
    return False
