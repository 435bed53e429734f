"""Compares the ranks' meetings, and words what does not fit. No I/O.

A program may make any group that it likes, also with processes that are no ranks. So a mistake is certain
only where no such process could mend it, or where the ranks' numbers and sizes show that they mean the job.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from rankrun._environ.network import is_loopback
from rankrun._model.ranks import RankSpec
from rankrun._model.stack_groups import name_ranks
from rankrun._observers.meeting.messages import Meeting

_MOST_LINES = 4
_IN_INIT = ("store", "group")
LEAVE_OUT = "Leave out rank= and world_size=, and torch takes them from RANK and WORLD_SIZE."


class Mistake(NamedTuple):
    ranks: list[int]
    words: str  # what follows those ranks in a sentence, and then the cure
    hangs: bool  # no rank can go on, unless other processes come
    is_certain: bool  # none will


def find(meetings: list[Meeting], specs: Mapping[int, RankSpec]) -> Mistake | None:
    """Takes one answer from each of the job's ranks, in their order."""
    if not all(one.size for one in meetings):
        return None  # the one that is late may be the one that all wait for
    # A loopback address is another place on each node.
    places = _grouped(
        meetings, lambda one: (specs[one.rank].node_rank if _is_local(one) else one.host, one.port)
    )
    found = _clash(meetings, places) or _apart(meetings, specs) or _short(meetings, places)
    if found and any(one.is_hasty for one in meetings):
        return found._replace(is_certain=False)
    return found


def table(meetings: list[Meeting]) -> str:
    """Says who meets where, and as who."""
    groups = _grouped(meetings, lambda one: (one.host, one.port, one.size))
    lines = [
        f"{name_ranks(_ranks(group)).capitalize()} came to {_address(group[0])} "
        f"as {name_ranks(one.number for one in group)} of {group[0].size}."
        for group in groups[:_MOST_LINES]
    ]
    if rest := [one.rank for group in groups[_MOST_LINES:] for one in group]:
        lines.append(f"{name_ranks(rest).capitalize()} came to other places, or with other sizes.")
    return "\n".join(lines)


def _clash(meetings: list[Meeting], places: list[list[Meeting]]) -> Mistake | None:
    """Finds ranks at one store that cannot be in one world. Later meetings may use a store in turns."""
    if any(one.ordinal > 1 for one in meetings):
        return None
    job_size = len(meetings)
    for place in places:
        if clash := _clash_among([one for one in place if (one.number, one.size) != (0, 1)], job_size):
            # With NCCL a rank gets through init_process_group, and hangs in its first collective.
            means_it = any(one.stage in _IN_INIT for one in place) or {one.size for one in place} == {
                job_size
            }
            return Mistake(*clash, hangs=all(one.stage for one in place), is_certain=means_it)
    return None


def _clash_among(place: list[Meeting], job_size: int) -> tuple[list[int], str] | None:
    sizes = Counter(one.size for one in place)
    if len(sizes) > 1:
        right = job_size if job_size in sizes else sizes.most_common(1)[0][0]
        odd, *_ = _grouped((one for one in place if one.size != right), lambda one: one.size)
        others = name_ranks(one.rank for one in place if one.size == right)
        words = f"gave init_process_group a world size of {odd[0].size}, and {others} gave {right}."
        return _ranks(odd), f"{words} {LEAVE_OUT}"
    if outside := [one for one in place if one.number >= one.size]:
        return _ranks(outside), outside_the_world(outside, job_size)
    if twins := [group for group in _grouped(place, lambda one: one.number) if len(group) > 1]:
        wrong = [one for group in twins for one in group if one.number != one.rank]
        words = f"gave init_process_group the number of another rank: {name_ranks(_ranks(twins[0]))} "
        words += f"each came as rank {twins[0][0].number}. Give it RANK, not LOCAL_RANK or a fixed number."
        return sorted(_ranks(wrong)), words
    return None


def outside_the_world(meetings: list[Meeting], job_size: int) -> str:
    return (
        f"came to init_process_group as {name_ranks(one.number for one in meetings)} in a world of "
        f"{meetings[0].size}, and the job has {job_size} ranks. {LEAVE_OUT}"
    )


def _apart(meetings: list[Meeting], specs: Mapping[int, RankSpec]) -> Mistake | None:
    """Finds ranks that mean the job's own world, and look for its store where it is not."""
    job_size = len(meetings)
    if {(one.number, one.size) for one in meetings} != {(number, job_size) for number in range(job_size)}:
        return None
    [server] = (one for one in meetings if one.number == 0)
    astray = [one for one in meetings if one.unanswered]
    if server.stage != "store" or server.unanswered or not astray:
        return None
    there, sought = specs[server.rank], f"looked for rank {server.rank}"
    # A rank may be making a world with its own children, or be one meeting ahead.
    is_certain = not any(one.has_children or one.ordinal != server.ordinal for one in meetings)
    if lost := [one for one in astray if one.port != server.port]:
        port = f"port {lost[0].port}" if len({one.port for one in lost}) == 1 else "other ports"
        words = (
            f"{sought} at {port}, and it listens at port {server.port}. All ranks need one port, and "
            "rankrun has put a free one in MASTER_PORT: use that, and choose none in the program."
        )
    elif lost := [
        one for one in astray if one.is_own_address and specs[one.rank].node_rank != there.node_rank
    ]:
        words = (
            f"{sought} at {lost[0].host}, which is the same machine, and it runs on {there.host}. "
            "rankrun has put its address in MASTER_ADDR: use that, and name no host in the program."
        )
    else:
        lost, is_certain = astray, False  # the network may yet come up
        words = (
            f"{sought} at {_address(lost[0])}, where nothing answers, and it listens on {there.host}. "
            "Use the MASTER_ADDR and MASTER_PORT that rankrun has set, or check the firewall."
        )
    return Mistake(_ranks(lost), words, True, is_certain)


def _short(meetings: list[Meeting], places: list[list[Meeting]]) -> Mistake | None:
    """Finds that every rank waits in a world which the job's ranks do not fill."""
    if not all(one.stage for one in meetings):
        return None
    if not all(
        len(place) < place[0].size and any(one.stage in _IN_INIT for one in place) for place in places
    ):
        return None
    sizes, job_size = {one.size for one in meetings}, len(meetings)
    if len(places) == len(sizes) == 1:
        words = (
            f"gave init_process_group a world size of {meetings[0].size}, and the job has {job_size} "
            f"rank{'s' * (job_size > 1)}. Unless other processes are to join, run {meetings[0].size} ranks, "
            "or leave out world_size=, and torch takes it from WORLD_SIZE."
        )
    else:
        words = (
            "waited in init_process_group, and too few came to each place. Unless other processes are to "
            "join, use the MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE that rankrun has set."
        )
    return Mistake(_ranks(meetings), words, True, False)


def _grouped(meetings: Iterable[Meeting], key: Callable[[Meeting], Hashable]) -> list[list[Meeting]]:
    groups: dict[Hashable, list[Meeting]] = {}
    for one in meetings:
        groups.setdefault(key(one), []).append(one)
    return list(groups.values())


def _ranks(meetings: Iterable[Meeting]) -> list[int]:
    return [one.rank for one in meetings]


def _is_local(meeting: Meeting) -> bool:
    return (
        is_loopback(meeting.host) or meeting.host.startswith("localhost") or meeting.host in ("0.0.0.0", "::")
    )


def _address(meeting: Meeting) -> str:
    return f"[{meeting.host}]:{meeting.port}" if ":" in meeting.host else f"{meeting.host}:{meeting.port}"
