"""Says where a rank's main thread is at this moment, and whether it waits for other ranks there.

It runs on the link's thread, many times a second, while the program stands still for want of the GIL.
"""

import math
import sys
from types import FrameType
from typing import NamedTuple

from rankrun._observers.diagnosis.shims import flight_recorder, gloo, nccl
from rankrun._observers.insight.timing.messages import LOADING, RUNNING, WAITING
from rankrun._rank import threads
from rankrun._rank.shims import c10d
from rankrun._rank.stack import module_of

_PLUMBING, _OWN, _LIBRARY, _LOADER, _TRAINING, _COLLECTIVE, _LAUNCHER = range(7)
_MODULES = {
    "torch.utils.data.dataloader.": _LOADER,
    "torch.autograd.": _TRAINING,
    "torch.optim.": _TRAINING,
    f"{c10d.MODULE}.": _COLLECTIVE,
    "torch.": _PLUMBING,
    "rankrun._rank.main.": _LAUNCHER,
    "rankrun.": _PLUMBING,
}
_MOST_FILES = _MOST_LINES = 5000
_KEPT_VISITS = 8
_HASTY = 0.00021  # seconds


class Glimpse(NamedTuple):
    where: str
    doing: str
    inside: str
    trains: bool  # it is in a backward or an optimizer, where gradients are off for another reason
    wants_core: bool


def spelled(file: str, folder: str) -> str:
    """Names a file alike on all nodes, whose copies of the project and libraries may lie anywhere."""
    return file.rpartition("-packages/")[2] if _is_installed(file) else file.removeprefix(f"{folder}/")


class Locator:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, tuple[int, str]] = {}

    def glimpse(self, innermost: FrameType) -> Glimpse:
        files, where, inside, seen = self._files, "", "", 0
        frame: FrameType | None = innermost
        while frame:
            kind, name = files.get(frame.f_code.co_filename) or self._learn(frame)
            if kind == _LAUNCHER:
                break
            if not where and (kind == _OWN or (kind == _LIBRARY and not inside)):
                place = f"{name}:{frame.f_lineno or frame.f_code.co_firstlineno}"
                where, inside = (place, inside) if kind == _OWN else ("", place)
            seen |= 1 << kind
            frame = frame.f_back
        state = threads.main_state()
        if seen & 1 << _LOADER:
            doing = LOADING
        elif files.get(innermost.f_code.co_filename, (0,))[0] == _COLLECTIVE or _awaits_collective(state):
            doing = WAITING
        else:
            doing = RUNNING
        wants_core = state == threads.RUNNING or (state == threads.TIMED and doing != WAITING)
        return Glimpse(where or inside, doing, where and inside, bool(seen & 1 << _TRAINING), wants_core)

    def _learn(self, frame: FrameType) -> tuple[int, str]:
        file, module = frame.f_code.co_filename, module_of(frame)
        if known := [kind for name, kind in _MODULES.items() if f"{module}.".startswith(name)]:
            kind = known[0]
        elif module.partition(".")[0] in sys.stdlib_module_names or (
            file[:1] == "<" and module != "__main__"
        ):
            kind = _PLUMBING
        else:
            kind = _LIBRARY if _is_installed(file) else _OWN
        if len(self._files) > _MOST_FILES:  # a program may generate code without end
            self._files.clear()
        learned = kind, spelled(file, self._folder)
        if file != "<string>":  # that is the name of `-c`, and of much generated code too
            self._files[file] = learned
        return learned


class Visits:
    """Tells a line that runs every so many steps by the numbers of those steps, which no load can blur."""

    def __init__(self) -> None:
        self._steps: dict[str, tuple[int, ...]] = {}

    def is_periodic(self, where: str, step: int) -> bool:
        """Takes a sample. A line that has been seen in only one step counts as periodic so far."""
        if step not in (steps := self._steps.get(where, ())):
            if len(self._steps) > _MOST_LINES:
                self._steps.clear()
            steps = self._steps[where] = (step, *steps)[:_KEPT_VISITS]
        return math.gcd(*(step - earlier for earlier in steps)) != 1


class Haste:
    """Shortens Python's switch interval, for the few rounds in which lines must be right.

    A sample waits that long for the GIL, and so lays shorter Python code to the next call that lets go of it.
    """

    def __init__(self) -> None:
        self._usual = 0.0  # while it is shortened

    def set(self, is_on: bool) -> None:
        if is_on and not self._usual and sys.getswitchinterval() > _HASTY:
            self._usual = sys.getswitchinterval()
            sys.setswitchinterval(_HASTY)
        elif not is_on and self._usual:
            if abs(sys.getswitchinterval() - _HASTY) < 2e-6:  # or the program has set its own
                sys.setswitchinterval(self._usual + 1e-7)  # it is cut to whole microseconds
            self._usual = 0.0


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def _awaits_collective(state: str) -> bool:
    """Whether it is blocked in native code while one is under way. gloo's waiters sleep, and CUDA's spin."""
    if state in (threads.PARKED, threads.RUNNING, "") and _is_behind(nccl.BACKEND):
        return True
    if state != threads.PARKED:
        return False
    # To look at gloo's threads takes longer, but before 2.8 torch has no counters for it.
    return _is_behind(gloo.BACKEND) if flight_recorder.is_there(gloo.BACKEND) else gloo.BACKEND.is_waiting({})


def _is_behind(backend: flight_recorder.Backend) -> bool:
    counters = flight_recorder.counters(backend) if c10d.uses(backend.name) else {}
    return any(enqueued != completed for enqueued, completed in counters.values())
