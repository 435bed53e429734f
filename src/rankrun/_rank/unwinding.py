"""Tells the driver, after a peer has failed, whether this rank is cleaning up or has clean-up code ahead."""

import sys
from types import FrameType
from typing import Any

from rankrun._rank.link import Link, operations_begun
from rankrun._wire.messages import AskUnwinding, Unwinding


def serve(link: Link) -> None:
    link.handlers[AskUnwinding] = lambda *_: link.send(Unwinding(link.rank, _state(link)))


def _state(link: Link) -> str:
    frame = sys._current_frames().get(link.main_thread)
    handled: Any = sys._current_exceptions().get(link.main_thread)
    if (handled[1] if isinstance(handled, tuple) else handled) is not None:
        return "unwinding"
    if not operations_begun():
        return "apart"
    return "guarded" if _is_guarded(frame) else "connected"


def _is_guarded(frame: FrameType | None) -> bool:
    """Whether an exception would now run an `except`, a `finally` or the end of a `with`."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("rankrun._"):
        if any(start <= frame.f_lasti < end for start, end in _protected_ranges(frame)):
            return True
        frame = frame.f_back
    return False


def _protected_ranges(frame: FrameType) -> list[tuple[int, int]]:
    import dis  # torch has loaded it

    code: Any = dis.Bytecode(frame.f_code)
    if sys.version_info >= (3, 11):
        return [(entry.start, entry.end) for entry in code.exception_entries]
    return [(one.offset, one.argval) for one in code if one.opname.startswith("SETUP_") and one.argval]
