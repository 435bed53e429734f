"""Whether a rank and its descendants are running, from /proc. Reading it does not touch them."""

from rankrun._agent import tree
from rankrun._base import proc


def runs(pid: int) -> bytes:
    """Changes whenever the main thread runs. Empty where the kernel does not tell."""
    counters = proc.read(f"{pid}/schedstat")
    if counters and not counters.startswith(b"0 "):
        return counters
    return proc.read(f"{pid}/status").partition(b"voluntary_ctxt_switches")[2]


def demand(pid: int) -> dict[int, float]:
    """For each thread of the rank's processes, the seconds that it has run or has waited for a core."""
    found = {}
    for member in tree.family(pid):
        for thread in proc.threads(member):
            if counters := proc.read(f"{member}/task/{thread}/schedstat").split():
                found[thread] = (int(counters[0]) + int(counters[1])) / 1e9
    return found
