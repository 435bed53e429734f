"""Finds the mistake behind an exception from init_process_group, in a rank or in a child of one. No I/O."""

import re
from collections.abc import Collection, Mapping

from rankrun._driver.evidence import Blame, RankState
from rankrun._driver.verdict import Ending
from rankrun._model.report import Cause
from rankrun._observers.meeting import mistakes
from rankrun._observers.meeting.messages import Meeting

# torch's two kinds of store word it differently, but each has the port in this line.
_PORT_TAKEN = re.compile(r"server socket has failed.*already in use")


def explained(
    ending: Ending,
    ranks: Mapping[int, RankState],
    unusual: Mapping[int, Meeting],
    jobs_ports: Collection[int],
) -> Ending:
    """Puts the mistake ahead of the exception, or adds a remark where it is only likely."""
    cause = ending.causes[0]
    text = cause.traceback + cause.message
    if cause.kind != "exception" or ", in init_process_group\n" not in text:
        return ending

    def because(culprits: list[int], words: str) -> Ending:
        mistake = Blame(Cause(culprits, ranks[culprits[0]].host, words, "", "mismatch"))
        return ending._replace(blames=[mistake, *ending.blames])

    outside = [one for _, one in sorted(unusual.items()) if one.number >= one.size]
    if any(one.rank in cause.ranks for one in outside):
        return because([one.rank for one in outside], mistakes.outside_the_world(outside, len(ranks)))
    if not (taken := _PORT_TAKEN.search(text)):
        return ending
    numbers = set(map(int, re.findall(r"\d+", taken[0])))
    is_jobs = not numbers.isdisjoint(jobs_ports)
    beside = [rank for rank, state in ranks.items() if state.host == cause.host]
    servers = [
        one for rank in beside if (one := unusual.get(rank)) and one.number == 0 and one.port in numbers
    ]
    if (usurpers := [one.rank for one in servers if one.rank != 0]) and (is_jobs or len(servers) > 1):
        return because(
            usurpers,
            f"came to init_process_group as rank 0, and only one rank can be that at port {servers[0].port}. "
            f"{mistakes.LEAVE_OUT}",
        )
    if "/multiprocessing/" not in text or len(beside) < 2:
        return ending
    cure = "Run it with -n 1, or drop the spawn and take each process's number from RANK and LOCAL_RANK."
    if is_jobs:
        return because(beside, f"each ran a script that starts its own ranks, all at one port. {cure}")
    return ending._replace(
        remark=f"The script starts its own ranks, and it runs {len(beside)} times on {cause.host}, "
        f"so they probably took each other's port. {cure}"
    )
