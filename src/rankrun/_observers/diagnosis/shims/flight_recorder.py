"""Reads the collectives that a rank has begun, and those that are pending, from torch's flight recorder.

Nothing else shows which collective each rank waits in. It calls the private `_dump_fr_trace_json`, and relies
on the fields of its entries. torch 2.6 lacks it, so there no deadlock is proven.
"""

import json
import sys
from typing import Any, NamedTuple

from rankrun._observers.diagnosis.messages import Wait
from rankrun._rank.shims.c10d import groups, members_of

APPLIES_TO = "torch 2.13"

# Sizes may rightly differ in gather, scatter and all_to_all.
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce", "all_gather")
_MOST_PENDING = 200


class Record(NamedTuple):
    pending: list[Wait]
    begun: dict[str, int]  # by group; none for one that the recorder may have forgotten
    timeout: float  # the shortest among the pending


def read() -> Record:
    """Reads the recorder, which holds the GIL for tens of milliseconds when it is full."""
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
    if recording and not any(records):  # it has forgotten nothing, so a group with no entry has begun none
        begun = dict.fromkeys(known, 0) | begun
    return Record(waits, begun, min(timeouts))
