"""What an area's module needs. Such a module has a generator, `rows(bench)`, of Rows."""

import compileall
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHON = sys.executable
RANKRUN = [str(Path(PYTHON).with_name("rankrun"))]
TORCHRUN = [str(Path(PYTHON).with_name("torchrun"))]

_PEER_TRIES = 4


class Bench(NamedTuple):
    folder: Path  # scratch space, removed afterwards
    quick: bool


class Failed(Exception):
    """A run gave no measurement."""


class Mismatch(Failed):
    """rankrun and its peer gave different results, which no repeat may hide."""


class Row(NamedTuple):
    """`ours` and `peer` each take one measurement, of which less is better."""

    name: str
    ours: Callable[[], float]
    peer: Callable[[], float] | None = None
    peer_name: str = ""
    ratio: float | None = None  # the target: the least that the peer's median may be, as a multiple of ours
    limit: float | None = None  # the target: the most that our median may be
    runs: int = 7
    unit: str = "s"
    warm_up: bool = True  # one run of each goes uncounted, to fill the caches


class Measured(NamedTuple):
    area: str
    name: str
    unit: str
    ours: list[float]
    peer: list[float]
    peer_name: str
    peer_failures: int
    least_ratio: float | None
    limit: float | None
    error: str = ""

    @property
    def ratio(self):
        if self.ours and self.peer and statistics.median(self.ours) > 0:
            return statistics.median(self.peer) / statistics.median(self.ours)
        return None

    @property
    def met(self):
        if self.error:
            return False
        if self.limit is not None and statistics.median(self.ours) > self.limit:
            return False
        return self.least_ratio is None or self.ratio is None or self.ratio >= self.least_ratio


def prepare():
    """An installed rankrun has its bytecode, as the peers have."""
    compileall.compile_dir(ROOT / "src", quiet=1)
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        os.environ.pop(name, None)


def measure(area, row, quick=False, seconds=float("inf")):
    """Runs ours and the peer in pairs, taking turns to go first, so that drift falls on both alike.

    After `seconds`, three pairs are enough.
    """
    deadline = time.monotonic() + seconds
    ours, peer, failures, error = [], [], [], ""
    uncounted = int(row.warm_up and not quick)
    sides = [lambda: ours.append(row.ours())]
    if row.peer:
        sides.append(lambda: peer.append(_persisting(row.peer, failures)))
    try:
        for index in range(uncounted + (max(1, row.runs // 4) if quick else row.runs)):
            for side in sides[::-1] if index % 2 else sides:
                side()
            if len(ours) - uncounted >= 3 and time.monotonic() > deadline:
                break
    except Failed as failure:
        error = str(failure) or "a run failed"
    ours, peer = ours[uncounted:], peer[uncounted:]
    return Measured(
        area, row.name, row.unit, ours, peer, row.peer_name, len(failures), row.ratio, row.limit, error
    )


def timed(argv, *, expect=0, timeout=600, **options):
    """Seconds from a command's start to its exit. `options` are Popen's."""
    return finished(argv, expect=expect, timeout=timeout, **options)[0]


def finished(argv, *, expect=0, timeout=600, **options):
    """The same, and what the command printed on either stream."""
    with tempfile.TemporaryFile() as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options
        start = time.perf_counter()
        with subprocess.Popen([str(word) for word in argv], **options) as process:
            try:
                in_time = _exits(process, timeout)
                seconds = time.perf_counter() - start
            finally:
                stop(process)
        output.seek(0)
        text = output.read().decode(errors="replace")
    if not in_time or process.returncode != expect:
        how = f"exited with {process.returncode}" if in_time else f"took over {timeout} s"
        raise Failed(f"{' '.join(process.args)[:300]} {how}:\n{text[-2000:]}")
    return seconds, text


def stop(process):
    """SIGTERM comes first, since torchrun's workers would survive a SIGKILL of their launcher."""
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(40)
    except subprocess.TimeoutExpired:
        process.kill()


def _exits(process, timeout):
    """Popen.wait polls when it has a time limit, and would add up to 50 ms."""
    fd = os.pidfd_open(process.pid)
    try:
        return bool(select.select([fd], [], [], timeout)[0])
    finally:
        os.close(fd)


def _persisting(peer, failures):
    for _ in range(_PEER_TRIES):
        try:
            return peer()
        except Mismatch:
            raise
        except Failed as failure:
            failures.append(failure)
    raise Failed(f"the peer failed {_PEER_TRIES} times running. {failures[-1]}")
