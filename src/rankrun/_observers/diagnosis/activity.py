"""What a rank and its descendants use of the machine, from /proc. Reading it does not touch them."""

import os
import time

from rankrun._agent import tree
from rankrun._base import proc
from rankrun._observers.diagnosis.messages import Usage

_STATES = {b"R": "running", b"S": "sleeping", b"D": "in I/O", b"T": "stopped", b"t": "stopped"}


def usage(rank: int, pid: int) -> Usage:
    family = [fields for member in _family(pid) if (fields := proc.stat_fields(member))] if pid else []
    if not family:
        return Usage(rank)
    state = _STATES.get(family[0][3], "")
    if state == "sleeping" and any(fields[3] == b"R" for fields in family):
        state = "running"
    ticks = sum(int(count) for fields in family for count in fields[14:18])
    pages = sum(int(fields[24]) for fields in family)
    processor, memory = ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")
    return Usage(rank, state, processor, memory, time.monotonic())


def runs(pid: int) -> bytes:
    """Changes whenever the main thread runs. Empty where the kernel does not tell."""
    counters = proc.read(f"{pid}/schedstat")
    if counters and not counters.startswith(b"0 "):
        return counters
    return proc.read(f"{pid}/status").partition(b"voluntary_ctxt_switches")[2]


def demand(pid: int) -> dict[int, float]:
    """For each thread of the rank's processes, the seconds that it has run or has waited for a core."""
    found = {}
    for member in _family(pid):
        for thread in proc.threads(member):
            if counters := proc.read(f"{member}/task/{thread}/schedstat").split():
                found[thread] = (int(counters[0]) + int(counters[1])) / 1e9
    return found


def _family(pid: int) -> list[int]:
    return [pid, *(process.pid for process in tree.descendants(root=pid))]
