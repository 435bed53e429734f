"""Completes a rank's stack with those of the threads and child processes that bear on it.

the main thread                             is shown with
waits for certain threads or children       those, but not the idle ones among busy ones
waits on a queue, a lock or any child       all that are in the user's own code
is a program without a link, as a shell     the Pythons below it
does anything else                          nobody
"""

import os

from rankrun._agent import tree
from rankrun._base import proc
from rankrun._model.frame import Companion, Frame
from rankrun._model.stacks import installed_part, is_library, standard_part
from rankrun._wire.messages import Stack

_MOST_PROCESSES = 64
_WAITING_ROOMS = (
    "threading.py",
    "queue.py",
    "selectors.py",
    "subprocess.py",
    "multiprocessing/",
    "concurrent/",
)
_STARTERS = ("threading.py", "multiprocessing/process.py", "multiprocessing/forkserver.py")
_KERNEL_WAITS = (b"futex", b"do_wait")
_WORKER = "torch/utils/data/_utils/worker.py"


class CompanionSearch:
    """Read the stacks of `pids`, and give them to `result`."""

    def __init__(self, seen: Stack, pid: int) -> None:
        self._seen, self._pid = seen, pid
        known = seen.companions or []
        self._waits = seen.state == "foreign" or _is_waiting(seen.frames) or _sleeps_in_own_code(seen, pid)
        below = tree.descendants(root=pid) if self._waits else []
        self._children = {one.pid: one.name for one in below if not one.is_cleaner}
        tied = {one.pid for one in known if one.tie}
        itself = [pid] if seen.state != "answered" and not seen.frames else []
        wanted = itself + sorted(self._children, key=lambda child: child not in tied)
        self.pids = list(filter(_is_python, wanted))[:_MOST_PROCESSES]

    def result(self, stacks: dict[int, list[Frame]]) -> Stack:
        seen = self._seen._replace(frames=self._seen.frames or stacks.get(self._pid, []))
        if not self._waits:
            return seen._replace(companions=None)
        known = seen.companions or []
        named = {one.pid: one for one in known}
        everyone = [one._replace(frames=_own_work(one.frames)) for one in known if not one.pid]
        for pid, name in self._children.items():
            child = named.get(pid) or Companion("child process", "", pid, [])
            if pid in stacks or not _has_ended(pid):
                everyone.append(_with_stack(child._replace(name=child.name or name), stacks.get(pid, [])))
        if seen.state == "foreign" and not seen.frames:  # a wrapper's Python stands for the rank
            first = next((pid for pid in self._children if _has_own_code(stacks.get(pid, []))), None)
            seen = seen._replace(frames=stacks[first] if first else [])
            everyone = [one for one in everyone if one.pid != first]
        return seen._replace(companions=list(map(_with_origin, _of_interest(everyone, seen))))


def loading_at(frames: list[Frame]) -> Frame | None:
    """Gives the innermost of the user's frames, if the stack is that of a DataLoader's worker."""
    worker = _with_stack(Companion("", "", 0, []), frames)
    own = [frame for frame in worker.frames if _has_own_code([frame])]
    return own[-1] if own and worker.kind else None


def _of_interest(everyone: list[Companion], seen: Stack) -> list[Companion]:
    tied = [one for one in everyone if one.tie]
    if not tied:
        is_wrapper = seen.state == "foreign" and not seen.frames
        if seen.state == "foreign" and not (is_wrapper or _is_waiting(seen.frames)):
            return []
        if is_wrapper:  # with Pythons that are all library code, or that cannot be read
            return [one for one in everyone if one.frames or _is_python(one.pid)]
        return [one for one in everyone if _has_own_code(one.frames)]
    if any(one.tie == "lingers" for one in tied):
        return tied
    busy = [one for one in tied if _has_own_code(one.frames) or not _is_waiting(one.frames)] or tied
    # A child that is a shell or a launcher says little, and one that waits may do so for its own children.
    handed_on = (one.pid for one in busy if one.pid and (not one.frames or _is_waiting(one.frames)))
    below = {member for pid in handed_on for member in tree.family(pid)}
    return busy + [one for one in everyone if one.pid in below and not one.tie and _has_own_code(one.frames)]


def _with_stack(child: Companion, frames: list[Frame]) -> Companion:
    work = _own_work(frames)
    if any(installed_part(frame.file) == _WORKER for frame in work):
        return child._replace(kind="DataLoader worker", name="", frames=work)
    if frames and not work:
        work = [Frame("", 0, "a native function", "")]
        return child._replace(frames=work, origin=frames)
    return child._replace(frames=work, origin=frames[: len(frames) - len(work)])


def _with_origin(one: Companion) -> Companion:
    """Keeps the user's line that started it, if it is at none of the user's now."""
    own = [frame for frame in one.origin or () if _has_own_code([frame]) and frame.file != "<string>"]
    return one._replace(origin=None if _has_own_code(one.frames) else own[-1:])


def _own_work(frames: list[Frame]) -> list[Frame]:
    """Leaves out how a thread or a process was started, which after a fork is its parent's whole stack."""
    starts = [
        index + 1
        for index, frame in enumerate(frames)
        if frame.function in ("_bootstrap", "_bootstrap_inner", "run", "main")
        and standard_part(frame.file) in _STARTERS
    ]
    return frames[max(starts, default=0) :]


def _is_waiting(frames: list[Frame]) -> bool:
    innermost = [frame for frame in frames if frame.line][-1:]
    return any(standard_part(frame.file).startswith(_WAITING_ROOMS) for frame in innermost)


def _sleeps_in_own_code(seen: Stack, pid: int) -> bool:
    """Whether it waits in a call that has no frame, such as a lock's `acquire`, `os.wait` or `os.system`."""
    if seen.state != "answered" or not _has_own_code([frame for frame in seen.frames if frame.line][-1:]):
        return False
    return any(name in proc.read(f"{pid}/wchan") for name in _KERNEL_WAITS)


def _has_own_code(frames: list[Frame]) -> bool:
    return any(frame.line and not is_library(frame.file) for frame in frames)


def _is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:
        return False


def _has_ended(pid: int) -> bool:
    return proc.stat_fields(pid)[3:4] in ([], [b"Z"])
