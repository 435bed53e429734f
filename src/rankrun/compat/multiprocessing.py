"""Stands for `torch.multiprocessing`. `spawn` and `start_processes` are rankrun's, and the rest torch's."""

import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

__all__ = ["spawn", "start_processes"]


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """Run `fn(index, *args)` in `nprocs` processes. Without `join`, return their ProcessContext.

    A failure raises torch's ProcessRaisedException or ProcessExitedException, for the process that caused it.
    """
    if start_method != "spawn":
        told = f"spawn ignores start_method={start_method!r}. Call start_processes for that."
        warnings.warn(told, FutureWarning, stacklevel=2)
    return start_processes(fn, args, nprocs, join, daemon)


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    """Like `spawn`, with a choice of start method. "fork" is left to torch."""
    # A fork has all of the caller's memory, which no pickle can give, and has nothing to import.
    if start_method == "fork" or nprocs < 1:
        return _original().start_processes(fn, args, nprocs, join, daemon, start_method)
    from rankrun.compat._spawn import starting

    context = starting.start(fn, tuple(args), nprocs, daemon, start_method, joins=join)
    if not join:
        return context
    while not context.join():
        pass
    return None


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_original(), name)


def _original() -> Any:
    return import_module("torch.multiprocessing")
