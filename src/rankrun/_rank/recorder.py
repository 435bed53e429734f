"""What torch knows of this rank's groups and operations.

All of it is private to torch, so any function here may raise anything under another version.
"""

import json
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from rankrun._observers.diagnosis.messages import Wait

# Sizes may rightly differ in gather, scatter and all_to_all.
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather")
_MOST_PENDING = 200


class Record(NamedTuple):
    pending: list[Wait]
    begun: dict[str, int]  # by group; none for one that the recorder may have forgotten
    timeout: float  # the shortest among the pending


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def groups() -> dict[str, Any]:
    return {name: group for group, name in list(c10d()._world.pg_names.items())}


def read() -> Record:
    """Holds the GIL for tens of milliseconds when the flight recorder is full."""
    pending, begun, timeouts, known = [], {}, [float("inf")], groups()
    records: list[int] = []  # the first one's number
    recording = False

    # Keeps no entry, since thousands of new objects would run the collector, and finalizers, on this thread.
    def take(entry: dict[str, Any]) -> None:
        nonlocal recording
        recording = recording or "ranks" in entry  # it lists groups only while it is on
        if "collective_seq_id" not in entry:
            return
        if not records:
            records.append(entry["record_id"])
        name, number = entry["process_group"][0], entry["collective_seq_id"]
        begun[name] = number
        if not entry["retired"]:
            operation = entry["profiling_name"].removeprefix("gloo:")
            tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=True)
            shape = ", ".join(f"{kind.lower()}{size}" for kind, size in tensors)
            pending.append((operation, name, number, shape if operation in _SAME_SHAPE else ""))
            timeouts.append(entry["timeout_ms"] / 1000)

    json.loads(sys.modules["torch"]._C._distributed_c10d._dump_fr_trace_json(True, False), object_hook=take)
    # One wait that may end is enough to clear a rank, so none can be left out.
    if len(pending) > _MOST_PENDING:
        raise OverflowError
    members = {name: members_of(known[name]) for name in {name for _, name, _, _ in pending}}
    waits = [
        Wait(operation, name, members[name], number, None, shape)
        for operation, name, number, shape in pending
    ]
    if recording and not any(records):
        begun = dict.fromkeys(known, 0) | begun
    return Record(waits, begun, min(timeouts))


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
