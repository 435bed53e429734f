"""Reads torch's flight recorder, in which each backend keeps a rank's last operations.

Nothing else shows which collective each rank waits in. The dumps are private, and so are the fields of their
entries. `gloo` and `nccl` each say where their dump is, and what it means. During a dump this replaces
`torch.__getattr__`, with no effect on other threads.
"""

import _thread
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from rankrun._model.frame import Frame

APPLIES_TO = "torch 2.8 to 2.16"

Entry = dict[str, Any]
Counters = dict[str, tuple[int, int]]  # by group, the last operation that was begun, and that has ended
_T = TypeVar("_T")

# A backend has one operation for all of torch's forms of it, so ranks may mix those.
_FORMS = {
    "all_reduce_barrier": "barrier",
    "allreduce_coalesced": "all_reduce",
    "all_to_all_single": "all_to_all",
    "_all_gather_base": "all_gather",
    "allgather_coalesced": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
}
# Of each kind of collective, the tensors that are the rank's own share.
_SHARES = dict.fromkeys(("all_reduce", "broadcast", "reduce", "all_gather", "gather", "all_to_all"), "input")
_SHARES |= dict.fromkeys(("reduce_scatter", "scatter"), "output")
UNEVEN = ("gather", "scatter", "all_to_all")  # in these the ranks need only agree on the type
_MOST_TENSORS = 3
_AUTOGRADS_THREAD = "pt_autograd"

_since = 0


class Backend(NamedTuple):
    name: str
    dump: str  # the name of torch's function, to which `_json` is added for the other format
    settle: Callable[[list[Entry]], None]  # gives each entry of one group `operation` and `pending`
    is_waiting: Callable[[Counters], bool]  # whether the rank has an operation under way
    raises: bool  # the program gets an exception when a peer has gone or a time-out is over


def forget_earlier() -> None:
    """Leaves out all entries so far, since groups that are made from now on take the names of former ones."""
    global _since
    _since = time.time_ns()


def counters(backend: Backend) -> Counters:
    """Reads them quickly, and with no CUDA call."""
    import json  # torch has loaded it

    dump = _function(f"{backend.dump}_json")
    status = json.loads(dump(False, False)).get("pg_status", {}) if dump else {}
    return {
        group: (int(its["last_enqueued_collective"]), int(its["last_completed_collective"]))
        for group, its in status.items()
    }


def read(backend: Backend, take: Callable[[dict[str, list[Entry]], bool], _T], *, stacks: bool) -> _T:
    """Gives `take` each group's entries, oldest first, and whether those are all that there ever were.

    A full recorder holds the GIL for tens of milliseconds. CUDA is asked about each pending operation.
    """
    import pickle  # torch has loaded it

    if not (dump := _function(backend.dump)):
        return take({}, False)
    with _without_inductor():
        data = dump(True, stacks, False)
    collects = gc.isenabled()
    # Thousands of new objects would run the collector, and the program's finalizers, on this thread.
    gc.disable()
    try:
        return take(*_by_group(backend, pickle.loads(data)))
    finally:
        if collects:
            gc.enable()


def is_there(backend: Backend) -> bool:
    return _function(backend.dump) is not None


def operation_of(entry: Entry) -> str:
    name: str = entry["profiling_name"].partition(":")[2]
    return _FORMS.get(name, name)


def shape_of(entry: Entry) -> str:
    """Words the rank's share, as in "float[4, 32]"."""
    words = [f"{kind}{size}" for kind, size in _tensors(entry)]
    return ", ".join(words[:_MOST_TENSORS]) + ", ..." * (len(words) > _MOST_TENSORS)


def size_of(entry: Entry) -> str:
    """Sums up what must be equal on all ranks. A backend sees no dimensions, only a number of elements."""
    if not (tensors := _tensors(entry)):
        return ""
    count = sum(math.prod(size) for _, size in tensors)
    return tensors[0][0] if entry["operation"] in UNEVEN else f"{tensors[0][0]} {count}"


def frames_of(entry: Entry) -> list[Frame]:
    """Returns the stack of the call, outermost first, with rankrun's own frames still in it."""
    return [Frame(one["filename"], one["line"], one["name"], "") for one in reversed(entry.get("frames", ()))]


def is_autograds(entry: Entry) -> bool:
    return str(entry.get("thread_name")).startswith(_AUTOGRADS_THREAD)


@contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, torch asks itself for `_inductor`, and so would import that, which takes seconds."""
    torch, thread = vars(sys.modules["torch"]), _thread.get_ident()
    lazily = torch["__getattr__"]

    def __getattr__(name: str) -> object:
        if name == "_inductor" and _thread.get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    torch["__getattr__"] = __getattr__
    try:
        yield
    finally:
        torch["__getattr__"] = lazily


def _tensors(entry: Entry) -> list[tuple[str, list[int]]]:
    if not (side := _SHARES.get(entry["operation"])):
        return []
    kinds, sizes = entry[f"{side}_dtypes"], entry[f"{side}_sizes"]
    return [(kind.lower(), list(size)) for kind, size in zip(kinds, sizes, strict=True)]


def _function(name: str) -> Any:
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def _by_group(backend: Backend, dump: dict[str, Any]) -> tuple[dict[str, list[Entry]], bool]:
    entries, groups = dump.get("entries") or [], dict[str, list[Entry]]()
    for entry in entries:
        if entry["time_created_ns"] >= _since:
            known = groups.setdefault(entry["process_group"][0], [])
            if known and known[0]["pg_id"] != entry["pg_id"]:  # one that has been made anew
                known.clear()
            known.append(entry)
    for known in groups.values():
        backend.settle(known)
    is_on = bool(dump.get("pg_config"))
    is_whole = not entries or (not entries[0]["record_id"] and entries[0]["time_created_ns"] >= _since)
    return {name: known for name, known in groups.items() if known}, is_on and is_whole
