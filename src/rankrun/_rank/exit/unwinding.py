"""Tells the driver, after a peer has failed, whether this rank is cleaning up or has clean-up code ahead.

The driver then holds back its SIGTERM, which would cut short a `finally` that saves a checkpoint. Once a
signal is on its way, `blocked` answers the same question.
"""

import signal
import sys
from typing import TYPE_CHECKING

from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, python_frames
from rankrun._rank.stack import is_rankruns, module_of, outwards
from rankrun._wire.rank_messages import AskUnwinding, Unwinding

if TYPE_CHECKING:
    from rankrun._rank.exit.blocked import BlockedRank


def serve(link: AgentLink) -> None:
    link.handlers[AskUnwinding] = _Answerer(link).answer


class _Answerer:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._blocked: BlockedRank | None = None

    def answer(self, question: AskUnwinding, _: bytes) -> None:
        state = ""
        try:
            state = self._take(question) if question.step else _state(self._link)
        finally:
            self._link.send(Unwinding(self._link.rank, state))

    def _take(self, question: AskUnwinding) -> str:
        if c10d.MODULE not in sys.modules:
            return ""
        if not self._blocked:
            from rankrun._rank.exit import blocked

            self._blocked = blocked.BlockedRank(self._link, before_the_signal=question.step == "mark")
        return self._blocked.take(question.step)


def _state(link: AgentLink) -> str:
    """Returns one of the states that the Unwinding message describes."""
    if link.leaving or link.handled_error() is not None:
        return "unwinding"
    if not c10d.has_gloo_group():
        return ""  # NCCL raises nothing in the program when a peer goes, so there is no error to wait for
    frame = sys._current_frames().get(link.main_thread)
    is_guarded = any(python_frames.is_protected(one) for one in outwards(frame) if not is_rankruns(one))
    # In a collective the handler could run only with the error, and would then cut the clean-up code short.
    if _has_own_handler() and not (is_guarded and module_of(frame).startswith("torch.distributed")):
        return "handles"
    return "guarded" if is_guarded else ""


def _has_own_handler() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return callable(handler) and not str(getattr(handler, "__module__", "")).startswith("rankrun._")
