"""Tells what a rank and its descendants use of the machine. It reads /proc, and so does not disturb them."""

import os
import time

from rankrun._agent import tree
from rankrun._agent.rank_process import RankProcess
from rankrun._base import proc
from rankrun._observers.inspect.messages import GetGpuUse, GetUsage, Usage
from rankrun._wire.rank_messages import Lingering

_STATES = {b"R": "running", b"S": "sleeping", b"D": "in I/O", b"T": "stopped", b"t": "stopped"}


def attach(rank: RankProcess) -> None:
    rank.from_driver[GetUsage] = lambda _: rank.report(_usage(rank.rank, rank.pid if rank.alive else 0))
    rank.from_driver[GetGpuUse] = lambda _: _ask_for_gpus(rank)
    rank.from_rank[Lingering] = lambda said: rank.report(
        said._replace(printed=rank.printed, processor=_usage(rank.rank, rank.pid).processor)
    )


def _ask_for_gpus(rank: RankProcess) -> None:
    from rankrun._observers.inspect import gpus

    gpus.ask(rank)


def _usage(rank: int, pid: int) -> Usage:
    family = [fields for member in tree.family(pid) if (fields := proc.stat_fields(member))] if pid else []
    if not family:
        return Usage(rank)
    state = _STATES.get(family[0][3], "")
    if state == "sleeping" and any(fields[3] == b"R" for fields in family):
        state = "running"
    ticks = sum(int(count) for fields in family for count in fields[14:18])
    pages = sum(int(fields[24]) for fields in family)
    processor, memory = ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE")
    return Usage(rank, state, processor, memory, time.monotonic())
