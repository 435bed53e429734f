"""What torch knows of this rank's groups and operations.

All of it is private to torch, so any function here may raise anything under another version.
"""

import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def groups() -> dict[str, Any]:
    return {name: group for group, name in list(c10d()._world.pg_names.items())}


def is_the_jobs(group: Any) -> bool:
    """Whether it met where the default group did. Members of any other may be processes that are no ranks."""
    return _store_of(group) is _store_of(c10d().group.WORLD)


def meeting_place() -> str:
    """The default group's port or file, which is the same for ranks that are in one group."""
    store = _store_of(c10d().group.WORLD)
    return str(getattr(store, "port", None) or os.path.basename(getattr(store, "path", "")))


def gloo_backends() -> dict[Any, Any]:
    """By group, for those that have one."""
    found = {}
    for group in groups().values():
        if any(device.type == "cpu" for device in group._device_types):
            backend = group._get_backend(sys.modules["torch"].device("cpu"))
            if backend.name() == "gloo":
                found[group] = backend
    return found


def _store_of(group: Any) -> Any:
    store = c10d()._world.pg_map[group][1]
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def members_of(group: Any) -> list[list[int]]:
    return ranges(c10d()._world.pg_group_ranks[group])


def ranges(ranks: Iterable[int]) -> list[list[int]]:
    """Start, stop and step of each even run."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] - runs[-1][0] == 1:
            runs[-1][1:] = rank + 1, rank - runs[-1][0]
        elif runs and rank == runs[-1][1] - 1 + runs[-1][2]:
            runs[-1][1] = rank + 1
        else:
            runs.append([rank, rank + 1, 1])
    return runs


def timeout_of(group: Any) -> float:
    backend = group._get_backend(sys.modules["torch"].device("cpu"))
    return float(backend.options._timeout.total_seconds())


def other_end(group: Any, variables: dict[str, Any]) -> int | None:
    """The peer or root that a call of torch.distributed names, as a global rank."""
    for name in ("src", "dst"):
        if variables.get(name) is not None:
            return int(variables[name])
        if variables.get(f"group_{name}") is not None:
            return int(c10d().get_global_rank(group, variables[f"group_{name}"]))
    return None


def partners_in(frame: FrameType) -> list[list[int]] | None:
    """The ranks that a call of torch.distributed deals with. None for any other frame."""
    code, variables = frame.f_code, frame.f_locals
    if frame.f_globals is not vars(c10d()) or "group" not in code.co_varnames[: code.co_argcount]:
        return None
    group = variables["group"] or c10d().group.WORLD
    peer = other_end(group, variables) if code.co_name in ("send", "isend", "recv", "irecv") else None
    return members_of(group) if peer is None else ranges([peer])
