"""Finds out whether this rank is truly blocked, and on what. It runs on the link's thread.

A rank is blocked when some thread waits in torch.distributed and no other could move by itself: each
is parked on a lock with no time-out, or is known to take no part. Whatever is not understood is a doubt.
"""

import _thread
import math
import os
import signal
import sys
import time
from typing import NamedTuple

from rankrun._observers.diagnosis import calls
from rankrun._observers.diagnosis.calls import Call
from rankrun._observers.diagnosis.messages import Circle, Probed, Wait
from rankrun._observers.diagnosis.shims import flight_recorder, gloo, python_threads
from rankrun._observers.diagnosis.shims.flight_recorder import UNEVEN, Entry, shape_of
from rankrun._rank import threads
from rankrun._rank.link import SHORT_TIMEOUT, AgentLink
from rankrun._rank.shims import c10d, older_gloo
from rankrun._rank.stack import stack_of
from rankrun._rank.threads import ASLEEP, PARKED, RUNNING, TIMED, Thread, Traffic

_MOST_PENDING = 200
_POLLER_TRIES = 30  # it wakes a hundred times a second, and on a busy machine then waits for a core


class Prober:
    """Answers the agent's probe, which comes once the main thread has stopped running."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._recorded: tuple[list[int], _Pending] | None = None  # with the mark at that time

    def probe(self, round: int) -> Probed:
        """Says what this rank waits for, and how it might still move by itself."""
        nothing = Probed(self._link.rank, round)
        if not c10d.operations_begun():
            return nothing
        try:
            return self._probe(nothing)
        except Exception:  # another version of torch, another kernel, or a rank on the move
            return nothing._replace(doubt="has a torch or a kernel that does not tell enough")

    def _probe(self, nothing: Probed) -> Probed:
        link = self._link
        in_call = {ident: calls.call_in(frame) for ident, frame in sys._current_frames().items()}
        del in_call[_thread.get_ident()]
        if not (link.done or in_call[link.main_thread].kind in ("c10d", "torch", "wait", "join")):
            return nothing
        if c10d.place_in_world() != (link.rank, int(link.variables["WORLD_SIZE"])):
            return nothing._replace(doubt="has another rank in torch than in the job")

        if any(gloo.forming_group(call.variables) for call in in_call.values()):
            older_gloo.name_pollers()
        native = {thread.id: thread for thread in threads.threads()}
        del native[_thread.get_native_id()]
        if native[os.getpid()].state == RUNNING:
            return nothing
        names = python_threads.native_ids(link.main_thread)
        python = {ident: native.pop(names[ident][0]) for ident in in_call if ident in names}
        polled = [_traffic(thread) for thread in native.values() if thread.name == c10d.GLOO_POLLER]
        idle = [one for one in polled if one]
        drained = bool(polled) and len(idle) == len(polled)
        aside = c10d.GLOO_POLLER, *gloo.BYSTANDERS
        others = [one for one in native.values() if not one.name.startswith(aside)]
        taking_part = [thread for ident, thread in python.items() if in_call[ident].kind != "bystander"]
        mark = [  # it changes if any thread that matters has run, or any byte has moved
            sum(thread.id + thread.switches for thread in others + taking_part),
            sum(one.moved for one in idle),
        ]
        if self._recorded is None or self._recorded[0] != mark:
            self._recorded = mark, _read_pending()
        record = self._recorded[1]
        entered = {
            name: min(most, record.begun.get(name, most)) for name, most in c10d.operations_begun().items()
        }
        found = nothing._replace(entered=entered, drained=drained, mark=mark)
        if link.done:
            return found

        waits, timeout, waiters = list(record.pending), record.timeout, []
        doubts = ["has a thread that Python did not start"] if len(python) < len(in_call) else []
        for ident, thread in python.items():
            call = in_call[ident]
            if direct := _direct_wait(call, thread):
                waits.insert(0, direct[0])
                timeout = min(timeout, direct[1])
                waiters.append(ident)
            elif thread.state == PARKED and call.kind in ("c10d", "torch", "wait") and record.pending:
                waiters.append(ident)
            elif call.kind != "bystander" and (thread.state != PARKED or _can_be_woken(thread, call)):
                doubts.append(f"has a thread, {names[ident][1]}, that may still act")
        if not waiters:
            return nothing._replace(doubt=doubts[0] if doubts else "")
        doubts += _native_doubts(others, len(record.pending))
        doubts += _outsider_doubts(waits, others)
        if timeout > SHORT_TIMEOUT:  # one operation may have less than its group
            timed = [one for one in (*others, *map(python.__getitem__, waiters)) if one.state == TIMED]
            timeout = min(map(threads.time_left, timed), default=timeout)
        if link.may_be_caught(timeout):
            doubts.append("has a time-out of 5 minutes or less, which it may mean to catch")
        if in_call[link.main_thread].kind == "join" and (name := _handled_signal()):
            doubts.append(f"has a handler for {name} that may still act")
        waiter = link.main_thread if link.main_thread in waiters else waiters[0]
        if len(waits) == 1 and in_call[waiter].function == waits[0].operation and waits[0].peer is None:
            root = c10d.other_end(c10d.groups()[waits[0].group], in_call[waiter].variables)
            waits = [waits[0]._replace(peer=root)]
        counted = drained and not gloo.connects_lazily()
        circle = Circle(
            gloo.meeting_place(),
            [c10d.members_of(group) for group in gloo.groups()],
            sum(one.connections for one in idle) if counted else None,
        )
        found = found._replace(waits=waits, circle=circle)
        if doubts:
            return found._replace(doubt=doubts[0], mark=None)
        frames = stack_of(sys._current_frames().get(waiter)) if nothing.round else None
        return found._replace(frames=frames)


def _can_be_woken(thread: Thread, call: Call) -> bool:
    """Whether the user at a prompt can wake a parked thread, or a signal's handler the main one.

    A main thread that only awaits other threads is judged by _handled_signal instead.
    """
    return call.kind == "debugger" or (thread.id == os.getpid() and call.kind != "join")


def _handled_signal() -> str:
    """Names a signal that the program handles. Any process or timer may send it, and it interrupts a join."""
    for number in sorted(signal.valid_signals()):
        handler = signal.getsignal(number)
        is_pythons = number == signal.SIGINT and handler is signal.default_int_handler
        is_ours = str(getattr(handler, "__module__", "")).startswith("rankrun.")
        if callable(handler) and not is_pythons and not is_ours:
            return str(getattr(number, "name", f"signal {number}"))
    return ""


def _outsider_doubts(waits: list[Wait], native: list[Thread]) -> list[str]:
    """Doubts a wait that a process outside the job might end.

    A request may be of any group, even one that torch.distributed does not list. Its workers show it.
    """
    groups = c10d.groups()
    names = {wait.group for wait in waits if wait.operation != "new_group"}
    unlisted = False
    if any(wait.operation == "wait" for wait in waits):
        names = set(groups)
        unlisted = sum(thread.name == c10d.GLOO_WORKER for thread in native) > gloo.worker_count()
    if unlisted or not all(gloo.is_the_jobs(groups[name]) for name in names):
        return ["has a group of its own making, whose members may be no ranks"]
    return []


class _Pending(NamedTuple):
    pending: list[Wait]
    begun: dict[str, int]  # by group; none for one that the recorder may have forgotten
    timeout: float  # the shortest among the pending


def _read_pending() -> _Pending:
    def take(groups: dict[str, list[Entry]], is_whole: bool) -> _Pending:
        known = c10d.groups()
        entries = [(name, entry) for name in groups for entry in groups[name] if entry["pending"]]
        # One wait that may end is enough to clear a rank, so none can be left out.
        if len(entries) > _MOST_PENDING:
            raise OverflowError
        entries.sort(key=lambda pair: pair[1]["record_id"])
        members = {name: c10d.members_of(known[name]) for name in {name for name, _ in entries}}
        waits = [
            Wait(one["operation"], name, members[name], one["collective_seq_id"], None, _equal_shape(one))
            for name, one in entries
        ]
        begun = dict.fromkeys(known if is_whole else (), 0)
        begun |= {name: its[-1]["collective_seq_id"] for name, its in groups.items()}
        return _Pending(waits, begun, min((one["timeout_ms"] / 1000 for _, one in entries), default=math.inf))

    if not flight_recorder.is_there(gloo.BACKEND):
        raise NotImplementedError
    return flight_recorder.read(gloo.BACKEND, take, stacks=False)


def _equal_shape(entry: Entry) -> str:
    return "" if entry["operation"] in UNEVEN else shape_of(entry)


def _direct_wait(call: Call, thread: Thread) -> tuple[Wait, float] | None:
    """Returns a wait that the thread does itself, and its time-out. The flight recorder has no such one."""
    world, given = c10d.module().group.WORLD, call.variables
    if call.kind == "c10d" and call.function in ("send", "recv") and thread.state == TIMED:
        group = given["group"] or world
        peer = c10d.other_end(group, given)
        wait = Wait(call.function, group.group_name, c10d.members_of(group), given["tag"], peer)
        return wait, gloo.timeout_of(group)
    if call.kind == "wait" and thread.state == TIMED:
        timeout = min(map(gloo.timeout_of, c10d.groups().values()))
        return Wait("wait", world.group_name, c10d.members_of(world), 0), timeout
    if thread.state == ASLEEP and (forming := gloo.forming_group(given)):
        name, ranks, timeout = forming
        return Wait("new_group", name, c10d.ranges(ranks), 0), timeout
    return None


def _native_doubts(others: list[Thread], pending: int) -> list[str]:
    """Doubts each native thread that is neither parked nor at work on one of the pending operations."""
    working = [thread for thread in others if thread.name == c10d.GLOO_WORKER and thread.state == TIMED]
    awake = [thread for thread in others if thread.state != PARKED and thread not in working]
    if len(working) > pending:
        return ["has an operation that torch's flight recorder does not show"]
    return [f"has a native thread, {thread.name}, that may still act" for thread in awake]


def _traffic(poller: Thread) -> Traffic | None:
    """Returns the traffic of one of gloo's pollers, if it is caught asleep with no bytes under way."""
    for _ in range(_POLLER_TRIES):
        if poller.state != RUNNING:
            break
        time.sleep(0.001)
        poller = threads.thread(poller.id)
    return threads.traffic(poller) if poller.state == ASLEEP else None
