"""Says what NCCL's part of torch's flight recorder means.

A call only queues its operation, so the program runs ahead and blocks later, in some call that waits for the
GPU. Only the recorder then shows that it waits for its peers. This relies on the names that torch gives
the operations, and on when it marks them as completed.
"""

import os
import re
import sys
import time

from rankrun._observers.diagnosis.shims.flight_recorder import (
    Backend,
    Counters,
    Entry,
    frames_of,
    operation_of,
)
from rankrun._rank.stack import outwards

APPLIES_TO = "torch 2.11 to 2.14"

_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_BATCH = "coalesced"  # the entry that follows those of a batch of sends and receives


def _settle(entries: list[Entry]) -> None:
    """Also gives a send or receive its `peer`, as a rank in the group."""
    is_watched, now = any(entry["retired"] for entry in entries), time.time_ns()
    blocks = raises_time_outs()
    later: dict[object, bool] = {}  # by batch, whether its last entry is pending: only that has an event
    has_ended = False  # a later collective, and so all before it, even those that a CUDA graph captured
    for entry in reversed(entries):
        name = operation_of(entry)
        # The watchdog's abort ends the kernel, which then looks completed, but it retires nothing more.
        gave_up = is_watched and not entry["retired"]
        gave_up &= now - entry["time_created_ns"] > entry["timeout_ms"] * 1e6
        pending = entry["state"] != "completed" or gave_up
        if blocks:  # torch then marks nothing, but no call returns before its operation has ended
            pending = pending and entry is entries[-1] and _is_in_a_call(entry)
        if transfer := _TRANSFER.fullmatch(name):
            name, entry["peer"] = transfer[1], int(transfer[2])
        if name == "scatter":  # torch records its two sides the wrong way round
            entry["output_sizes"], entry["output_dtypes"] = entry["input_sizes"], entry["input_dtypes"]
        if transfer or name == _BATCH:
            entry["is_p2p"] = True
            pending = later.setdefault(("p2p", entry["p2p_seq_id"]), pending)
        else:
            pending = later.setdefault(entry["collective_seq_id"], pending) and not has_ended
            has_ended = not pending
        entry["operation"], entry["pending"] = name, pending


def _is_in_a_call(entry: Entry) -> bool:
    """Whether some thread is still within the call that made the entry, or else in a backward."""
    running = {
        (one.f_code.co_filename, one.f_lineno)
        for frame in sys._current_frames().values()
        for one in outwards(frame)
    }
    callers = [frame[:2] for frame in frames_of(entry)[:-1]]
    return running.issuperset(callers) if callers else any("/torch/autograd/" in file for file, _ in running)


def _is_waiting(counters: Counters) -> bool:
    # Sends have numbers of their own in the same fields, so a smaller one says nothing.
    return any(enqueued != completed for enqueued, completed in counters.values())


def raises_time_outs() -> bool:
    """Whether the program gets an exception for one. Otherwise torch aborts the process."""
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "0").lower() not in ("0", "false")


BACKEND = Backend("nccl", "_dump_nccl_trace", _settle, _is_waiting, raises=False)
