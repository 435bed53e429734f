"""Notices that a rank sends to or receives from a single peer, as the stages of a pipeline do.

gloo records no such call, and with NCCL it is too short for a sample to meet. So this stands in for two
methods of torch's ProcessGroup until one is looked up, and puts the real one back before it is called.
"""

from collections.abc import Callable
from typing import Any

from rankrun._rank.shims import c10d

APPLIES_TO = "torch 2.6 to 2.16"


def on_next(callback: Callable[[], object]) -> None:
    """Calls back at the next send, and at the next receive. Any thread may call it, and may do so again."""
    kind = c10d.group_class()
    for name in ("send", "recv") if kind else ():
        if not isinstance(method := vars(kind)[name], _Decoy):
            setattr(kind, name, _Decoy(name, method, callback))


class _Decoy:
    def __init__(self, name: str, method: Any, callback: Callable[[], object]) -> None:
        self._name, self._method, self._callback = name, method, callback

    def __get__(self, group: object, kind: type) -> Any:
        if group is not None:
            setattr(c10d.group_class(), self._name, self._method)
            self._callback()
        return self._method.__get__(group, kind)
