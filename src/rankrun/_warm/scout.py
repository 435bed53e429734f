"""Looks ahead: runs the start of the program in a fork that can have no effect, to see what it imports.

A scout ends at the first library that the template lacks, at a preloaded one that would be wrong, at its
first effect, or when it has computed for a moment without importing. Its output is discarded.
"""

import gc
import io
import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from rankrun._base import kernel
from rankrun._warm import binaries, sandbox, settings, stand_ins
from rankrun._warm.learning import WORTH_SHARING
from rankrun._warm.origins import LIBRARY, lineage, top
from rankrun._warm.recording import Recorder
from rankrun._warm.safety import fork_quietly, reseed_after_fork
from rankrun._warm.settings import NO_CHANGES, Changes, Settings
from rankrun._warm.shims import import_spies
from rankrun._warm.shims.device_count import DeviceCounter
from rankrun._warm.step import Step
from rankrun._warm.taint import Unfit
from rankrun._warm.verifying import Verifier

MISSING, WRONG, ASKED, ENDED, UNABLE = "missing", "wrong", "asked", "ended", "unable"

IMPATIENT = "computes for a while"

# Seconds of CPU time without an import, after which a scout ends. Every job waits for the first.
_QUIET_TIME = 0.05
_PATIENT_TIME = 0.4  # while an import is known, or likely, to be still to come
_LIBRARY_TIME = 3.0  # inside a library that only ranks can import
_WAIT_TICK = 0.1  # seconds on the clock, as is the next
_DEADLINE = 15.0  # for a wait in native code, or for a slow disk


class Sighting(NamedTuple):
    """How far a scout came."""

    kind: str
    settings: Settings
    out: list[int]  # the steps that the program has asked for, by their place on the shelf
    where: str = ""  # the program's line
    what: str = IMPATIENT  # a predicate of it, for WRONG and ENDED
    module: str = ""  # for MISSING, for WRONG the step's root, and for ASKED the question
    names: list[str] = []  # noqa: RUF012  (that the statement imports from it)
    changes: Changes = NO_CHANGES
    own_files: list[str] = []  # noqa: RUF012
    lent: list[int] = []  # noqa: RUF012  (those of `out` that came out for a dependency of theirs)
    by_rank: bool = False  # it has read one of a rank's variables, and then asked for a library
    searched: dict[tuple[str, str], bool] = {}  # noqa: RUF012  (as in binaries.py)


class Mission(NamedTuple):
    run: Callable[[Callable[[str], NoReturn]], object]  # the program; it gets a function that ends the scout
    given: Collection[str]  # the variables that rankrun has set
    of_a_rank: Collection[str]
    shown: Sequence[Step]
    left: Mapping[str, Unfit | None]  # the libraries that no template imports
    expected: Collection[Step]  # that an earlier scout has reached
    ends_there: bool
    is_patient: bool  # a rank has met an import that no scout has waited for
    guessed: Collection[str]  # the packages whose late imports would take over any part that is left out


def send_scout(recorder: Recorder, mission: Mission) -> Sighting:
    """Runs one scout, under this process's settings."""
    last = Sighting(
        UNABLE, settings.current(), [], what="this system has no seccomp filters to look ahead in"
    )
    try:
        data = in_child(lambda report: _Scout(recorder, mission, report).run())
    except OSError as error:
        return last._replace(what=f"no process could be started to look ahead ({error.strerror})")
    stream = io.BytesIO(data)
    with suppress(EOFError, ValueError, TypeError):
        while True:
            last = Sighting(*marshal.load(stream))
    binaries.searched.update(last.searched)
    return last._replace(settings=Settings(*last.settings), changes=Changes(*last.changes))


def in_child(work: Callable[[int], object]) -> bytes:
    """Does work in a fork that has no streams, and returns what that wrote to the descriptor that it got."""
    ours, theirs = os.pipe()
    parent, chunks = os.getpid(), []
    with open(ours, "rb", buffering=0) as pipe:
        try:
            if (pid := fork_quietly()) == 0:
                try:
                    kernel.die_with(parent)
                    work(theirs)
                finally:
                    os._exit(0)
        finally:
            os.close(theirs)
        waiter, end = select.poll(), time.monotonic() + _DEADLINE
        waiter.register(pipe, select.POLLIN)
        while waiter.poll(max(0, end - time.monotonic()) * 1000) and (chunk := pipe.read(1 << 16)):
            chunks.append(chunk)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return b"".join(chunks)


def silence() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nothing, fd)
    os.close(nothing)


class _Scout(Verifier):
    counts_libraries = True  # the later imports of a template would miss their patches

    def __init__(self, recorder: Recorder, mission: Mission, report: int) -> None:
        reseed_after_fork()
        gc.disable()
        super().__init__(recorder, mission.given)
        self._mission, self._report = mission, report
        self._has_read = self._by_rank = self._is_trying = False
        self._lent: list[int] = []
        self._times: list[float] = []  # its CPU time at each tick

    def run(self) -> None:
        self._fake_terminals()
        silence()
        sandbox.enter([1, 2, self._report], self._held_back)
        self._tell(ENDED)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGPROF, lambda *_: self._end(IMPATIENT))
        signal.signal(signal.SIGALRM, self._end_if_waiting)
        signal.setitimer(signal.ITIMER_REAL, _WAIT_TICK, _WAIT_TICK)
        sys.addaudithook(self._audit)
        self.progress()
        DeviceCounter(unknown=lambda it: self._end("counts the GPUs", ASKED, module=it)).__enter__()
        self.start(self._mission.shown)
        try:
            with import_spies.variables(self._read, searched=self._searched):
                self._mission.run(self._end)
        except BaseException as error:
            self._end(
                "ends" if isinstance(error, SystemExit) else f"raises {type(error).__name__} when tried"
            )
        self._end("ends")

    def progress(self) -> None:
        is_patient = self._mission.is_patient or not (self.shelf.out and self._has_arrived())
        seconds = _LIBRARY_TIME if self._importing else _PATIENT_TIME if is_patient else _QUIET_TIME
        self._limit(seconds)

    def _limit(self, seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        # This one kills, where native code keeps Python's handler waiting.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds + _QUIET_TIME)

    def _admit(self, step: Step) -> bool:
        self._by_rank = self._has_read  # first, since one of the step's effects may be this scout's end
        return super()._admit(step)

    def wrong(self, step: Step, objection: str, changes: Changes) -> None:
        self._end(objection, WRONG, module=step.root, changes=tuple(changes))

    def lending(self, step: Step, name: str) -> None:
        self._lent.append(self.shelf.steps.index(step))

    def brought_out(self, step: Step) -> None:
        if self._is_trying:
            self._end("")  # the template must see how they depend on each other
        if self._mission.ends_there and self._has_arrived():
            self._end("")
        self._tell(ENDED)
        self.progress()

    def missing(self, name: str) -> object:
        if left := [each for each in lineage(name) if each in self._mission.left]:
            unfit = self._mission.left[left[-1]]
            self._tell(ENDED, what=f"imports {name}")
            self._limit(_LIBRARY_TIME)
            if unfit and unfit.is_discreet:
                for module in (module for part in unfit.parts for module in part.modules):
                    if module in self.shelf.owners:
                        __import__(module)
                stand_ins.put_in_place(
                    name, self.shelf.owners.__contains__, partial(self._end, f"uses {name}")
                )
            return None
        (asked, names), (_, lazily) = self.statement, self.caller()
        changes = self.circumstances.changes(settings.current(), lazily=lazily)
        wanted = [str(each) for each in names] if asked == name else []
        by_rank, self._by_rank = self._by_rank, self._has_read
        self._tell(MISSING, module=name, names=wanted, changes=tuple(changes))
        if not (lazily and top(name) in sys.modules) or top(name) in self._mission.guessed:
            os._exit(0)
        # Libraries load many small parts as they work, and none is worth another scout. So it has a try,
        # and what it has just reported stands unless that is over quickly.
        self._is_trying, self._by_rank = True, by_rank
        time_left = signal.getitimer(signal.ITIMER_PROF)[0]
        self._limit(WORTH_SHARING)
        return time_left

    def imported(self, name: str, token: Any, error: BaseException | None) -> None:
        if not self._is_trying:
            self.progress()
        else:
            self._limit(token or _QUIET_TIME)
            self._is_trying = False
            self.circumstances.excuse()
            self._tell(ENDED)

    def _end_if_waiting(self, _: int, frame: FrameType | None) -> None:
        """The sandbox must allow a wait for a lock. One inside importlib is for a slow disk."""
        self._times.append(time.process_time())
        is_importing = frame and frame.f_code.co_filename.startswith("<frozen importlib")
        if len(self._times) > 2 and self._times[-1] - self._times[-3] < _WAIT_TICK / 50 and not is_importing:
            self._end("waits")

    def _has_arrived(self) -> bool:
        return all(step in self.shelf.out for step in self._mission.expected)

    def _read(self, name: str) -> None:
        self._has_read |= name in self._mission.of_a_rank

    def _searched(self, frame: object) -> None:
        self._has_read |= not self._importing

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        # Libraries that are loaded later would take symbols from this one.
        if event == "ctypes.dlopen" and args[0] and not str(args[0]).startswith("libc."):
            scope = sys._getframe(2).f_globals
            if self.origins.of_scope(scope) != LIBRARY:
                self.circumstances.others.add("native libraries")

    def _fake_terminals(self) -> None:
        """Answers for the rank's streams, which are like the template's, and not for /dev/null."""
        plain, answers = os.isatty, {fd: os.isatty(fd) for fd in (1, 2)}

        def isatty(fd: int) -> bool:
            return self._end("asks about its input") if fd == 0 else answers.get(fd) or plain(fd)

        os.isatty = isatty
        for fd, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
            vars(stream)["isatty"] = partial(isatty, fd)

    def _held_back(self, call: str) -> None:
        self._end(_EFFECTS.get(call, "has an effect"))

    def _end(self, what: str, kind: str = ENDED, **details: Any) -> NoReturn:
        try:
            for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL, signal.ITIMER_REAL):
                signal.setitimer(timer, 0)
            if not self._is_trying:
                self._tell(kind, what=what, **details)
        finally:
            os._exit(0)

    def _tell(self, kind: str, **details: Any) -> None:
        """Reports as it goes, since the kernel may end it without a word."""
        out = [index for index, step in enumerate(self.shelf.steps) if step in self.shelf.out]
        state: Any = tuple(settings.current())
        sighting = Sighting(
            kind,
            state,
            out,
            self.caller()[0],
            own_files=self.own_files(),
            lent=self._lent,
            by_rank=self._by_rank,
            searched=binaries.searched,
            **details,
        )
        data = marshal.dumps(tuple(sighting._replace(changes=tuple(sighting.changes))))  # type: ignore[arg-type]
        while data:
            data = data[os.write(self._report, data) :]


_EFFECTS = {
    **dict.fromkeys(("open", "openat"), "writes a file or opens a device"),
    **dict.fromkeys(("mkdir", "mkdirat"), "makes a folder"),
    "clone": "starts a process",
    "socket": "opens a socket",
    "read": "reads its input",
    "clock_nanosleep": "sleeps",
}
