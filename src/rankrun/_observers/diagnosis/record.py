"""Makes a rank's Record from torch's flight recorders and the rank's own frames, whatever the backend."""

import _thread
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice, pairwise
from types import FrameType
from typing import Any

from rankrun._model.frame import Frame
from rankrun._observers.diagnosis.messages import (
    Collective,
    GroupRecord,
    Numbers,
    Record,
    Site,
    Wait,
    Wrapping,
)
from rankrun._observers.diagnosis.shims import ddp, flight_recorder, gloo, nccl
from rankrun._observers.diagnosis.shims.flight_recorder import Backend, Entry
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, older_gloo
from rankrun._rank.stack import module_of, outwards, stack_of

_BEFORE, _AFTER = 10, 6  # how many collectives are kept around the first that is pending
_MOST_TRANSFERS = _MOST_SITES = 16
_TRANSFERS = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
_CALLERS = 3  # how far from a wait() its batch of sends and receives is looked for


def of_rank(link: AgentLink, round: int = 0, *, force: bool = False, is_still: bool = False) -> Record:
    """`is_still` if the main thread was standing still at the last pulse."""
    nothing = Record(link.rank, round)
    try:
        return _RecordMaker(link, force).fill(nothing, is_still) if c10d.MODULE in sys.modules else nothing
    except Exception:  # another version of torch, or a rank on the move
        return nothing


class _RecordMaker:
    def __init__(self, link: AgentLink, force: bool) -> None:
        self._link, self._force = link, force
        self._known = c10d.groups()
        self._groups: list[GroupRecord] = []
        self._sites: dict[tuple[bool, tuple[Frame, ...]], int] = {}
        self._transfers: list[Wait] = []
        self._times: list[int] = []
        self._whole: list[str] = []

    def fill(self, record: Record, is_still: bool) -> Record:
        import traceback  # torch has loaded it

        link = self._link
        if self._known and c10d.place_in_world() != (link.rank, int(link.variables["WORLD_SIZE"])):
            return record  # its groups are not of the job's ranks
        for backend in [nccl.BACKEND] if older_gloo.recorder_is_unmade else [gloo.BACKEND, nccl.BACKEND]:
            flight_recorder.read(backend, partial(self._take, backend), stacks=True)
        frames = sys._current_frames()
        main = frames.get(link.main_thread)
        del frames[_thread.get_ident()]
        error = link.handled_error()
        # A failed rank's frames are in its traceback.
        failed_in = [*traceback.walk_tb(error.__traceback__)] if error else []
        if failed_in and self._force and self._known and module_of(failed_in[-1][0]) == c10d.MODULE:
            self._note_root(failed_in[-1][0], lambda last: self._was_called_from(last, failed_in[:-1]))
        if main and self._known:
            self._note_call(main)
        gaps = [(later - earlier) / 1e9 for earlier, later in pairwise(sorted(self._times))]
        record = record._replace(
            groups=self._groups,
            sites=[Site(list(stack), in_backward) for in_backward, stack in self._sites],
            transfers=self._transfers[:_MOST_TRANSFERS],
            main=Site(stack_of(main)),
            whole=self._whole,
            longest_gap=max(gaps, default=None),
        )
        is_waiting = self._transfers or any(one.pending for its in self._groups for one in its.collectives)
        if not (is_waiting or self._force):
            return record  # what follows runs the program's code, or takes its locks
        # A main thread that runs may come to DDP at any moment, and then keep its lock while it waits.
        stays = is_still or module_of(main) == c10d.MODULE or module_of(main).startswith("rankrun.")
        if stays and not any(map(ddp.may_hold_its_lock, frames.values())):
            record = record._replace(unused=ddp.unused_parameters())
        places = [*traceback.walk_stack(main), *failed_in] if main else failed_in
        if self._force:  # looking at a frame's variables keeps them alive
            record = record._replace(numbers=[_numbers_of(*one) for one in places if _may_loop(one[0])])
        if found := ddp.being_wrapped(frame for frame, _ in places):
            record = record._replace(
                wrapping=Wrapping(c10d.members_of(found[1]), found[2], stack_of(found[0]))
            )
        if error is None:
            return record
        from rankrun._rank import failure

        # Describing it runs the program's own code, which a rank that may go on is spared.
        propagating = failure.is_propagating(error)
        handling = failure.describe(link.rank, error) if propagating or self._force else None
        return record._replace(handling=handling, propagating=propagating)

    def _take(self, backend: Backend, groups: dict[str, list[Entry]], is_whole: bool) -> None:
        self._whole += [backend.name] * is_whole
        for name, entries in groups.items():
            group = self._known.get(name)
            self._times += [entry["time_created_ns"] for entry in entries]
            # Of the parts of an uneven collective, the last stands for all.
            numbered = {one["collective_seq_id"]: one for one in entries if not one["is_p2p"]}
            begun = max(numbered, default=0)
            if group is not None and not gloo.is_the_jobs(group):
                continue  # its members may be no ranks
            members = [] if group is None else c10d.members_of(group)
            collectives = list(numbered.values())
            first = next((at for at, one in enumerate(collectives) if one["pending"]), len(collectives))
            kept = collectives[max(0, first - _BEFORE) : first + _AFTER]
            timeouts = [one["timeout_ms"] / 1000 for one in kept if one["pending"]]
            can_catch = backend.raises or nccl.raises_time_outs()
            may_give_up = can_catch and any(map(self._link.may_be_caught, timeouts))
            described = [self._collective(one) for one in kept]
            self._groups.append(
                GroupRecord(name, backend.name, members, begun, described, backend.raises, may_give_up)
            )
            self._note_transfers(group, entries)
            # Where else it has made collectives shows which loops and branches all ranks go through.
            distinct = {tuple(map(id, entry.get("frames", ()))): entry for entry in entries}
            for entry in list(distinct.values())[-_MOST_SITES:] if self._force else ():
                self._site_of(entry)

    def _site_of(self, entry: Entry) -> int:
        stack = tuple(flight_recorder.frames_of(entry))
        in_backward = flight_recorder.is_autograds(entry) or any(map(_is_backward, stack))
        return self._sites.setdefault((in_backward, stack), len(self._sites))

    def _collective(self, entry: Entry) -> Collective:
        age = (time.time_ns() - entry["time_created_ns"]) / 1e6
        return Collective(
            entry["collective_seq_id"],
            entry["operation"],
            entry["pending"],
            self._site_of(entry),
            flight_recorder.shape_of(entry),
            flight_recorder.size_of(entry),
            overdue=entry["pending"] and age > entry["timeout_ms"],
        )

    def _note_transfers(self, group: Any, entries: list[Entry]) -> None:
        """Notes the first pending send or receive with the rest of its batch, unless it is only queued."""
        pending = [one for one in entries if one["pending"]]
        for one in pending if group is not None and pending and pending[0]["is_p2p"] else ():
            if "peer" in one and one["p2p_seq_id"] == pending[0]["p2p_seq_id"]:
                self._note_transfer(
                    one["operation"], group, c10d.other_end(group, {"group_dst": one["peer"]})
                )

    def _note_call(self, frame: FrameType) -> None:
        """Adds what only the main thread's frames tell: a root, or a wait that no recorder shows."""
        if module_of(frame) != c10d.MODULE:
            # Looking at a frame's variables keeps them alive, which a healthy program's own are spared.
            callers = islice(outwards(frame), _CALLERS)
            near = [one for one in callers if self._force or module_of(one).startswith("torch.distributed.")]
            for request in [] if self._transfers else c10d.requests_in(near):
                self._note_transfer(_TRANSFERS[request.op.__name__], request.group, request.peer)
            return
        function, given = frame.f_code.co_name, gloo.arguments_in(frame)
        group = given.get("group") or c10d.module().group.WORLD
        if forming := gloo.forming_group(given):
            self._transfers.append(Wait("new_group", forming[0], c10d.ranges(forming[1]), 0))
        elif function in _TRANSFERS:
            self._note_transfer(_TRANSFERS[function], group, c10d.other_end(group, given), given["tag"])
        else:
            self._note_root(frame, lambda last: last.pending)

    def _note_root(self, frame: FrameType, is_it: Callable[[Collective], bool]) -> None:
        """Takes it from the arguments of torch's function, if the group's last collective is that call."""
        given = gloo.arguments_in(frame)
        group = given.get("group") or c10d.module().group.WORLD
        for its in (one.collectives for one in self._groups if one.name == group.group_name):
            if its and its[-1].operation == frame.f_code.co_name and is_it(its[-1]):
                its[-1] = its[-1]._replace(root=c10d.other_end(group, given))

    def _was_called_from(self, collective: Collective, callers: list[tuple[FrameType, int]]) -> bool:
        lines = {(one.file, one.line) for one in list(self._sites)[collective.site][1]}
        return lines.issuperset((frame.f_code.co_filename, line) for frame, line in callers)

    def _note_transfer(self, operation: str, group: Any, peer: int | None, tag: int = 0) -> None:
        wait = Wait(operation, group.group_name, c10d.members_of(group), tag, peer)
        if wait not in self._transfers:
            self._transfers.append(wait)


def _may_loop(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] not in ("torch", "rankrun")


def _numbers_of(frame: FrameType, line: int) -> Numbers:
    values = {
        name: value
        for name, value in list(frame.f_locals.items())
        if type(value) is int and abs(value) < 1e12
    }
    return Numbers(frame.f_code.co_filename, line, values)


def _is_backward(frame: Frame) -> bool:
    return frame.function in ddp.BACKWARD and "/torch/autograd/" in frame.file
