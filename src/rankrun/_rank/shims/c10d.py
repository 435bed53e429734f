"""Reads what torch.distributed knows of this rank's groups, and of the calls that are in progress.

torch publishes no list of groups, and no count of their operations. So this reads `_world` in
`torch.distributed.distributed_c10d` and the local variables of that module's functions, and knows gloo's
threads by name. Nothing here imports torch. Under another version any function may raise anything, unless
it says otherwise.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

APPLIES_TO = "torch 2.6 to 2.16"

MODULE = "torch.distributed.distributed_c10d"
# The names of the threads that carry out a group's collectives, and that move its bytes.
GLOO_WORKER, GLOO_POLLER = "pt_gloo_runloop", "gloo_tcp_loop"


def module() -> Any:
    return sys.modules[MODULE]


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def group_class() -> Any:
    """Returns ProcessGroup, or None if torch has not loaded it. It never raises."""
    return getattr(sys.modules.get("torch._C._distributed_c10d"), "ProcessGroup", None)


def groups() -> dict[str, Any]:
    """Returns this rank's groups by name."""
    return {name: group for group, name in list(module()._world.pg_names.items())}


def has_gloo_group() -> bool:
    return uses("gloo")


def uses(backend: str) -> bool:
    """Whether any group uses this backend. It never raises."""
    world = getattr(sys.modules.get(MODULE), "_world", None)
    return backend in str(list(getattr(world, "pg_backend_config", {}).values()))


def operations_begun() -> dict[str, int]:
    """Counts the collectives, sends and receives of each group, by name. It never raises."""
    try:
        return {name: int(group._get_sequence_number_for_group()) for name, group in groups().items()}
    except Exception:  # no torch, or another version of it
        return {}


def place_in_world() -> tuple[int, int]:
    """Returns this process's rank in the default group, and that group's size."""
    return module().get_rank(), module().get_world_size()


def default_store() -> Any:
    return module()._get_default_store()


def members_of(group: Any) -> list[list[int]]:
    """Returns a group's global ranks, as ranges."""
    return ranges(module()._world.pg_group_ranks[group])


def other_end(group: Any, variables: dict[str, Any]) -> int | None:
    """Returns the peer or root that a call's local variables name, as a global rank."""
    for name in ("src", "dst"):
        if variables.get(name) is not None:
            return int(variables[name])
        if variables.get(f"group_{name}") is not None:
            return int(module().get_global_rank(group, variables[f"group_{name}"]))
    return None


def partners_in(frame: FrameType) -> list[list[int]] | None:
    """Returns the ranks that a call of torch.distributed deals with, or None for any other frame."""
    code, variables = frame.f_code, frame.f_locals
    if frame.f_globals is not vars(module()) or "group" not in code.co_varnames[: code.co_argcount]:
        return None
    group = variables["group"] or module().group.WORLD
    peer = other_end(group, variables) if code.co_name in ("send", "isend", "recv", "irecv") else None
    return members_of(group) if peer is None else ranges([peer])


def requests_in(frames: Iterable[FrameType]) -> list[Any]:
    """Returns the P2POps in the lists of the first frame that has any. A request does not name its peer."""
    kind = module().P2POp
    for frame in frames:
        lists = (value for value in list(frame.f_locals.values()) if type(value) is list and value)
        if found := [one for its in lists if type(its[0]) is kind for one in its if type(one) is kind]:
            return found
    return []


def ranges(ranks: Iterable[int]) -> list[list[int]]:
    """Shortens ranks to the start, stop and step of each even run, which keeps a message small."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] - runs[-1][0] == 1:
            runs[-1][1:] = rank + 1, rank - runs[-1][0]
        elif runs and rank == runs[-1][1] - 1 + runs[-1][2]:
            runs[-1][1] = rank + 1
        else:
            runs.append([rank, rank + 1, 1])
    return runs
