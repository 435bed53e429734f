"""Reads the facts about gloo's groups that a diagnosis needs, beyond those in _rank/shims/c10d.py.

It reads the private store, backend and options of a group, and the local variables of the function that
makes one, and it knows torch's native threads by name. Under another version any function may raise
anything, which the probe reports as a doubt.
"""

import os
import sys
from types import FrameType
from typing import Any

from rankrun._observers.diagnosis.shims.flight_recorder import Backend, Entry, operation_of
from rankrun._rank import threads
from rankrun._rank.shims import c10d

APPLIES_TO = "torch 2.6 to 2.16"

BYSTANDERS = ("pt_tcpstore", "jemalloc_bg", "cuda")  # native threads that wake, but start no operation

_ARGUMENTS = ("group", "src", "dst", "group_src", "group_dst", "tag")
_NEW_GROUP_ARGUMENTS = ("global_ranks_in_group", "group_name", "backend_str", "timeout")


def _settle(entries: list[Entry]) -> None:
    """gloo retires a collective whether it has ended well or not.

    torch 2.16 also records its sends and receives. They are left out, since the frames tell of those.
    """
    entries[:] = [one for one in entries if not one["profiling_name"].startswith(("gloo:send", "gloo:recv"))]
    for entry in entries:
        entry["operation"] = operation_of(entry)
        entry["pending"] = not entry["retired"]


def _is_waiting(_: object) -> bool:
    """Whether the main thread sleeps while one of gloo's works. The counters can be out of order."""
    try:
        return threads.main().state == threads.PARKED and any(
            one.name == c10d.GLOO_WORKER and one.state == threads.TIMED for one in threads.threads()
        )
    except OSError:
        return False


BACKEND = Backend("gloo", "_dump_fr_trace", _settle, _is_waiting, raises=True)


def arguments_in(frame: FrameType) -> dict[str, Any]:
    """Copies from a frame of c10d the few variables that say whom it waits for."""
    if frame.f_code.co_name == "_create_gloo_process_group":  # from torch 2.14 on
        frame = frame.f_back or frame
    known = frame.f_locals
    wanted = _NEW_GROUP_ARGUMENTS if frame.f_code.co_name == "_new_process_group_helper" else _ARGUMENTS
    return {name: known.get(name) for name in wanted}


def forming_group(arguments: dict[str, Any]) -> tuple[str, list[int], float] | None:
    """Returns the name, ranks and time-out of the subgroup whose members a call waits for, if it does."""
    if arguments.get("backend_str") != "gloo" or connects_lazily() or not arguments["global_ranks_in_group"]:
        return None
    return arguments["group_name"], arguments["global_ranks_in_group"], arguments["timeout"].total_seconds()


def connects_lazily() -> bool:
    """Whether gloo connects on first use. Otherwise it waits at the store for each member of a new group."""
    return "TORCH_GLOO_LAZY_INIT" in os.environ


def is_the_jobs(group: Any) -> bool:
    """Whether a group met where the default one did. Any other may have members that are no ranks."""
    store, jobs = _store_of(group), _store_of(c10d.module().group.WORLD)
    address = [(getattr(one, "host", None), getattr(one, "port", None)) for one in (store, jobs)]
    return store is jobs or address[0] == address[1] != (None, None)  # split_group() clones the store


def meeting_place() -> str:
    """Returns the default group's port or file, which is the same for ranks that are in one group."""
    store = _store_of(c10d.module().group.WORLD)
    return str(getattr(store, "port", None) or os.path.basename(getattr(store, "path", "")))


def groups() -> list[Any]:
    """Returns the groups that have a gloo backend."""
    on_cpu = (one for one in c10d.groups().values() if any(kind.type == "cpu" for kind in one._device_types))
    return [group for group in on_cpu if _backend_of(group).name() == "gloo"]


def worker_count() -> int:
    """Returns how many worker threads those groups have."""
    return sum(_backend_of(group).options._threads for group in groups())


def timeout_of(group: Any) -> float:
    return float(_backend_of(group).options._timeout.total_seconds())


def _backend_of(group: Any) -> Any:
    return group._get_backend(sys.modules["torch"].device("cpu"))


def _store_of(group: Any) -> Any:
    store = c10d.module()._world.pg_map[group][1]
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store
