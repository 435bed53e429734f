"""A live thread's stack. Imports nothing new, so that all ranks can answer a look at once."""

import sys
from types import FrameType

from rankrun._model.frame import Frame


def stack_of(frame: FrameType | None) -> list[Frame]:
    """The frames of the program, without those of whatever started it.

    The agent reads the source lines, once for all its ranks, except those that exist only here.
    """
    cache = getattr(sys.modules.get("linecache"), "cache", {})
    frames = []
    while frame:
        code = frame.f_code
        if not str(frame.f_globals.get("__name__")).startswith("rankrun._"):
            line, cached = frame.f_lineno or code.co_firstlineno, cache.get(code.co_filename, ())
            source = "".join(cached[2][line - 1 : line]) if len(cached) > 2 else ""
            frames.append(Frame(code.co_filename, line, code.co_name, source.strip()))
        elif code.co_name in ("run_program", "run_rank"):
            break
        frame = frame.f_back
    return frames[::-1]
