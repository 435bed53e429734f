"""The doctor's rank on a node. It imports torch once, and forks a process for each end of a trial.

It never starts CUDA itself, which no fork would survive. So a trial may hang or crash, or set a variable that
NCCL reads only once, and leave the next untouched.
"""

import json
import math
import os
import re
import resource
import selectors
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rankrun._base.text import shorten
from rankrun._cli.doctor.trials import RoundDone, TesterReady, TrialResult
from rankrun._rank.link import AgentLink

_COUNTING_TIME = 90.0
_DYING_TIME = 30.0
_MOMENT = 1.0  # by which the ends of a trial may differ in noticing one event
_LONGEST_ERROR = 400


def serve(link: AgentLink) -> None:
    """Runs the rounds that the doctor sends. It is the rank's entry."""
    import torch.distributed as dist

    from rankrun._cli.doctor import exercise

    store = next(dist.rendezvous("env://"))  # all trials meet at the job's store, which this opens
    processes = [counting := _TrialProcess(0, exercise.count_gpus(), _COUNTING_TIME)]
    _watch(processes)
    gpus, model = counting.value or (0, "")
    link.say(TesterReady(gpus, model, counting.error))
    while True:
        order = link.hear()[0]
        _close(processes)  # only now is it certain that their peers on other nodes have finished
        if not order.trials:
            break
        processes = [
            _TrialProcess(place, exercise.take_part(trial, rank, f"{order.number} {place}"), order.limit)
            for place, trial in enumerate(order.trials)
            for rank, end in enumerate(trial.ends)
            if end.node == link.rank
        ]
        _watch(processes)
        results = [(one.trial, TrialResult(one.value or 0, one.error, one.after)) for one in processes]
        link.say(RoundDone(results))
    del store


class _TrialProcess:
    """Runs the steps in a child, which writes a line for each and one for how it ended."""

    def __init__(self, trial: int, steps: Iterator[object], limit: float) -> None:
        self.trial, self._limit = trial, limit
        self.value: Any = None  # the last step's
        self.error, self.after, self.ended = "", 0.0, False
        self._began, self._unread = time.monotonic(), b""
        self.deadline, self._forsaken = self._began + limit, False
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            _work(steps, theirs, self._printed.fileno())
        os.close(theirs)

    def fileno(self) -> int:
        return self._pipe

    def read(self) -> None:
        data = os.read(self._pipe, 1 << 16)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for kind, content in map(json.loads, lines):
            if kind == "end":
                self._end(content, 0)
            elif not self._forsaken:
                self.value, self.deadline = content, time.monotonic() + self._limit
        if not data:
            self._end(f"its process died{self._last_words()}", _MOMENT)  # a peer may have noticed first

    def forsake(self) -> None:
        """Its peer has failed, and under NCCL it would wait without end. It may yet raise an error too."""
        self.deadline, self._forsaken = min(self.deadline, time.monotonic() + _MOMENT), True

    def give_up(self) -> None:
        if self._forsaken:
            self._end("its peer failed", -math.inf)
        else:  # ahead of the error that this brings to a peer
            self._end(f"it hung for {self._limit:g} s{self._last_words(any_line=False)}", _MOMENT)

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def close(self, deadline: float) -> None:
        while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.005)
        os.close(self._pipe)
        self._printed.close()

    def _end(self, error: str, earlier: float) -> None:
        self.error, self.after, self.ended = error, time.monotonic() - self._began - earlier, True
        if error:
            self.kill()

    def _last_words(self, any_line: bool = True) -> str:
        """NCCL's watchdog prints an error and then sleeps for a minute, so even a hang may have a reason."""
        descriptor = self._printed.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
        patterns = [r"Last error:\n(.+)", r"what\(\):(.+)", r"Fatal Python error:(.+)", *[r".+"] * any_line]
        words = next(filter(None, (re.findall(pattern, text) for pattern in patterns)), None)
        return f": {shorten(words[-1].strip(), _LONGEST_ERROR)}" if words else ""


def _work(steps: Iterator[object], pipe: int, printed: int) -> None:
    import faulthandler

    def say(kind: str, content: object) -> None:
        os.write(pipe, json.dumps([kind, content]).encode() + b"\n")

    try:
        os.dup2(printed, 1)
        os.dup2(printed, 2)
        faulthandler.enable(2)  # the rank's own would report a crash as the rank's
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            for value in steps:
                say("step", value)
        except Exception as error:
            say("end", _gist(error))
        else:
            say("end", "")
        # Its peers may still be at work, so it keeps its connections until the tester kills it.
        signal.pause()
    finally:
        os._exit(1)


def _gist(error: Exception) -> str:
    """Takes the first line, and the last where NCCL has put its own reason there."""
    head, _, reason = str(error).partition("Last error:")
    lines = [part.strip().partition("\n")[0] for part in (head, reason)]
    return f"{type(error).__name__}: " + " ".join(shorten(line, _LONGEST_ERROR) for line in lines if line)


def _watch(processes: Sequence[_TrialProcess]) -> None:
    """Returns when all have ended, or have run out of time."""
    with selectors.DefaultSelector() as selector:
        for process in processes:
            selector.register(process, selectors.EVENT_READ, process)
        while running := [process for process in processes if not process.ended]:
            for key, _ in selector.select(min(process.deadline for process in running) - time.monotonic()):
                key.data.read()
            failed = {process.trial for process in processes if process.error}
            for process in running:
                if process.trial in failed:
                    process.forsake()
                if not process.ended and time.monotonic() >= process.deadline:
                    process.give_up()
                if process.ended:
                    selector.unregister(process)


def _close(processes: Sequence[_TrialProcess]) -> None:
    """Waits a while for them to free their GPUs. One that is stuck in a faulty driver never ends."""
    for process in processes:
        process.kill()
    deadline = time.monotonic() + _DYING_TIME
    for process in processes:
        process.close(deadline)
