"""Reads a live thread's frames. It imports nothing new, so that all ranks can give their stacks at once."""

from collections.abc import Iterator
from types import FrameType

from rankrun._model.frame import Frame
from rankrun._rank.shims.python_frames import remembered_line

_STARTERS = ("run_program", "run_rank")  # beyond these lie the frames of the boot file or of the template


def stack_of(innermost: FrameType | None) -> list[Frame]:
    """Returns the program's frames, outermost first, without those of whatever started it.

    They have a source line only if it is in memory. The agent reads the rest, once for all its ranks.
    """
    frames = []
    for frame in outwards(innermost):
        code = frame.f_code
        if not is_rankruns(frame):
            file, line = code.co_filename, frame.f_lineno or code.co_firstlineno
            frames.append(Frame(file, line, code.co_name, remembered_line(file, line).strip()))
        elif code.co_name in _STARTERS:
            break
    return frames[::-1]


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def is_rankruns(frame: FrameType) -> bool:
    return module_of(frame).startswith("rankrun._")
