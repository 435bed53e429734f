"""Tells the driver, after a peer has failed, whether this rank is cleaning up or has clean-up code ahead."""

import sys
from types import FrameType
from typing import Any

from rankrun._rank.link import Link
from rankrun._wire.messages import AskUnwinding, Unwinding


def serve(link: Link) -> None:
    link.handlers[AskUnwinding] = lambda *_: link.send(Unwinding(link.rank, _state(link.main_thread)))


def _state(thread: int) -> str:
    handled: Any = sys._current_exceptions().get(thread)
    if (handled[1] if isinstance(handled, tuple) else handled) is not None:
        return "unwinding"
    return "guarded" if _has_gloo_group() and _is_guarded(sys._current_frames().get(thread)) else ""


def _has_gloo_group() -> bool:
    """NCCL raises nothing in the program when a peer goes, so there is no error to wait for."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return "gloo" in str(list(getattr(world, "pg_backend_config", {}).values()))


def _is_guarded(frame: FrameType | None) -> bool:
    """Whether an exception would now run an `except`, a `finally` or the end of a `with`."""
    while frame:
        is_ours = str(frame.f_globals.get("__name__")).startswith("rankrun._")
        if not is_ours and any(start <= frame.f_lasti < end for start, end in _protected_ranges(frame)):
            return True
        frame = frame.f_back
    return False


def _protected_ranges(frame: FrameType) -> list[tuple[int, int]]:
    import dis  # torch has loaded it

    code: Any = dis.Bytecode(frame.f_code)
    if sys.version_info >= (3, 11):
        return [(entry.start, entry.end) for entry in code.exception_entries]
    return [(one.offset, one.argval) for one in code if one.opname.startswith("SETUP_") and one.argval]
