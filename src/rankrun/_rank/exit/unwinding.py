"""Tells the driver, after a peer has failed, whether this rank is cleaning up or has clean-up code ahead."""

import signal
import sys
from types import FrameType
from typing import Any

from rankrun._rank.link import AgentLink
from rankrun._wire.messages import AskUnwinding, Unwinding


def serve(link: AgentLink) -> None:
    link.handlers[AskUnwinding] = lambda *_: link.send(Unwinding(link.rank, _state(link)))


def _state(link: AgentLink) -> str:
    if link.leaving or link.handled_error() is not None:
        return "unwinding"
    if not _has_gloo_group():
        return ""
    frame = sys._current_frames().get(link.main_thread)
    is_guarded = _is_guarded(frame)
    # In a collective the handler could run only with the error, and would then cut the clean-up code short.
    if _has_own_handler() and not (is_guarded and _module(frame).startswith("torch.distributed")):
        return "handles"
    return "guarded" if is_guarded else ""


def _has_own_handler() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return callable(handler) and not str(getattr(handler, "__module__", "")).startswith("rankrun._")


def _module(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def _has_gloo_group() -> bool:
    """NCCL raises nothing in the program when a peer goes, so there is no error to wait for."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return "gloo" in str(list(getattr(world, "pg_backend_config", {}).values()))


def _is_guarded(frame: FrameType | None) -> bool:
    """Whether an exception would now run an `except`, a `finally` or the end of a `with`."""
    while frame:
        is_ours = _module(frame).startswith("rankrun._")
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
