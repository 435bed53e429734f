"""Replaces torch's and fairseq's ways to start ranks with adapters, in this process, as each is imported.

An installed package, such as Accelerate, has those names in its source, and no setting for others.
Nothing is imported ahead, so a program can still set variables before torch reads them.
"""

import threading
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from rankrun._rank.loading import when_loaded

APPLIES_TO = "torch 2.6 to 2.16"

# The modules that define the names, from which the others import them. LaunchConfig stays torch's,
# which elastic_launch takes too.
_REPLACED = {
    "torch.distributed.run": ("torchrun", ["get_args_parser", "parse_args", "run", "main"]),
    "fairseq.distributed.utils": ("fairseq", ["call_main", "distributed_init", "infer_init_method"]),
    "torch.distributed.launcher.api": ("torchrun", ["elastic_launch"]),
    "torch.multiprocessing.spawn": ("multiprocessing", ["spawn", "start_processes"]),
}


def replace_launchers() -> None:
    """Call it before torch or fairseq is imported."""
    for module, (adapter, names) in _REPLACED.items():
        when_loaded(module, partial(_replace, adapter, names))


def _replace(adapter: str, names: list[str], module: ModuleType) -> None:
    for name in names:
        ours = getattr(import_module(f"rankrun.compat.{adapter}"), name)
        setattr(module, name, ours if isinstance(ours, type) else _in_place_of(getattr(module, name), ours))


def _in_place_of(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """An adapter that leaves a case to torch, such as a fork, calls this name again and must get torch's."""
    thread = threading.local()

    @wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "in_adapter", False):
            return theirs(*args, **kwargs)
        thread.in_adapter = True
        try:
            return ours(*args, **kwargs)
        finally:
            thread.in_adapter = False

    return call
