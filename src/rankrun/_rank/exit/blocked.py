"""Tells whether a rank that was told to stop is blocked on its peers, and frees or ends it on request.

Python runs a signal's handler only between two instructions, so never while a native call waits.

it waits in              which shows as                                         and is
gloo                     a timed wait, and no byte moving                       freed: its connections break
the forming of a group   the same instruction as before the signal              freed, if it waits on a socket
a call behind NCCL       that too, and a queued operation that does not end     never freed

To abort NCCL would free a rank, but the kernels behind the operation would then run on its unfinished
result, and clean-up code would save that.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType

from rankrun._base import kernel, proc
from rankrun._rank import threads
from rankrun._rank.exit import flush_streams
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, connections, python_handlers, python_signals
from rankrun._rank.stack import module_of, outwards

_GLOO, _FORMING, _NCCL = "gloo", "forming", "nccl"


class BlockedRank:
    """Lives on the link's thread, from around the signal on. It keeps no frame."""

    def __init__(self, link: AgentLink, *, before_the_signal: bool) -> None:
        self._link = link
        self._at_first = self._place() if before_the_signal else None
        self._before: object = None  # the wait at the last look
        self._tried: object = None  # the wait that it has tried to break
        self._checking = False
        self._pollers: dict[int, threads.Thread] = {}

    def take(self, step: str) -> str:
        """Takes a step of the AskUnwinding message, and returns a state of the Unwinding message."""
        wait = kind, _ = self._wait()
        is_still, self._before = wait == self._before, wait
        # Not only when it is freed here: a peer may close their connection at any time.
        if self._checking != bool(kind) and (not kind or is_still or step == "mark"):
            self._checking = bool(kind)
            python_signals.check_at_every_error(on=self._checking)
        if not (kind and is_still) or self._has_a_thread_at_work():
            return ""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return "has work"  # it may let the program go on, and its peers may only be slow
        if wait != self._tried and kind in (_GLOO, _FORMING):
            if step == "free":
                self._tried = wait
                (connections.close_gloo if kind == _GLOO else connections.close_store)()
            return "blocked"
        if self._has_clean_up():
            return "has work"
        if step == "end":
            _die_of(signal.SIGINT)
        return "queued" if kind == _NCCL else "stuck"

    @property
    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._link.main_thread)

    def _place(self) -> object:
        return [(id(one.f_code), one.f_lasti) for one in outwards(self._frame)], c10d.operations_begun()

    def _wait(self) -> tuple[str, object]:
        """Returns the kind of wait, if any, and a mark that changes with any progress in it."""
        place = self._place()
        is_unaware = place == self._at_first  # its handler has yet to run
        if is_unaware and connections.is_forming_a_group(self._frame):
            return _FORMING, place
        with suppress(OSError):  # the kernel does not tell, or a thread has just ended
            if (moved := self._gloos_wait(is_unaware=is_unaware)) is not None:
                return _GLOO, (place, moved)
            # The GPU may have a collective queued while the program writes a file.
            if is_unaware and (counters := connections.nccl_under_way()) and not _is_in_the_kernel():
                return _NCCL, (place, counters, _bytes_written())
        return "", None

    def _gloos_wait(self, *, is_unaware: bool) -> object:
        everyone, main = threads.threads(), threads.main()
        workers = [one for one in everyone if one.name == c10d.GLOO_WORKER]
        # A worker waits for a collective, and the caller itself for a send or a receive.
        in_transfer = main.state == threads.TIMED and (is_unaware or module_of(self._frame) == c10d.MODULE)
        is_waiting = in_transfer or any(one.state == threads.TIMED for one in workers)
        if not is_waiting or main.state not in (threads.PARKED, threads.TIMED):
            return None
        # A poller wakes often, and shows which sockets are its own only while it sleeps.
        pollers = [one for one in everyone if one.name == c10d.GLOO_POLLER]
        self._pollers |= {one.id: one for one in pollers if one.state == threads.ASLEEP}
        traffic = [one.id in self._pollers and threads.traffic(self._pollers[one.id]) for one in pollers]
        # A new object equals no other, so that bytes under way never look like a standstill.
        return (main.switches, workers, traffic if all(traffic) else object()) if pollers else None

    def _has_a_thread_at_work(self) -> bool:
        """Whether one is running, or will wake by itself and may be saving.

        A daemon counts only once the program has had its KeyboardInterrupt, and may be waiting for it.
        """
        is_aware = self._place() != self._at_first
        for one in threading.enumerate():
            if one.ident not in (self._link.main_thread, self._link.own_thread) and one.native_id:
                state = threads.thread(one.native_id).state
                if state == threads.RUNNING or (state != threads.PARKED and (is_aware or not one.daemon)):
                    return True
        return False

    def _has_clean_up(self) -> bool:
        if self._link.leaving or self._link.handled_error() is not None:
            return True
        return any(map(_cleans_up, outwards(self._frame)))


def _die_of(number: int) -> None:
    flush_streams()
    kernel.libc.signal(number, int(signal.SIG_DFL))  # Python lets only the main thread do this
    os.kill(os.getpid(), number)


def _cleans_up(frame: FrameType) -> bool:
    """Those of torch, Python and rankrun only log or set a mode. Any other library may be a trainer."""
    if module_of(frame).partition(".")[0] in ("torch", "rankrun", *sys.stdlib_module_names):
        return False
    return any(not names or not _are_torchs(names, frame) for names in python_handlers.guards(frame))


def _are_torchs(names: list[str], frame: FrameType) -> bool:
    """Such a `with`, as of no_grad or autocast, only sets a mode."""
    objects = (frame.f_globals.get(name) for name in names)
    homes = (getattr(one, "__module__", None) or getattr(one, "__name__", "") for one in objects)
    return all(str(home).partition(".")[0] == "torch" for home in homes)


def _is_in_the_kernel() -> bool:
    return proc.stat_fields(f"self/task/{os.getpid()}")[3:4] == [b"D"]


def _bytes_written() -> list[bytes]:
    """By the main thread."""
    return [
        line for line in proc.read(f"self/task/{os.getpid()}/io").splitlines() if line.startswith(b"wchar")
    ]
