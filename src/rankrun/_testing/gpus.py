"""Chooses the GPUs that a test's ranks see, and shares them out among the workers of a pytest-xdist run."""

import errno
import os
import socket
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from rankrun._environ.gpus import visible_gpus
from rankrun._testing.settings import RanksSettings

_POLL = 0.02


class TooFewGpus(Exception):
    """The test needs more GPUs than there are. Its text is the reason to skip it."""


def choose_gpus(
    settings: RanksSettings,
    env: Mapping[str, str],
    local: bool,
    make_room: Callable[[], object],
    held: ExitStack,
) -> list[str] | None:
    """Returns the devices, or None for all that each node has. They are taken until `held` is closed."""
    if settings.gpus == 0:
        return []
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    if not local:
        if run and settings.gpus:  # the ranks count their nodes' GPUs, so such tests take turns
            held.callback(GpuClaim(["hosts"], 1, run, make_room).release)
        return None
    devices, count = visible_gpus(env), settings.gpus
    if count is None:
        if not run or not devices or settings.backend not in ("auto", "nccl"):
            return None
        count = min(settings.n, len(devices))
    if count > len(devices):
        raise TooFewGpus(f"needs {count} GPU{'s' * (count > 1)}, and this machine has {len(devices)}")
    if not run:
        return devices[:count]
    claim = GpuClaim(devices, count, run, make_room)
    held.callback(claim.release)
    return claim.devices


class GpuClaim:
    """Holds `count` of the devices, against every other process that gives the same `run`.

    A lock is a name in Linux's abstract socket space, which ends with its process and leaves no file.
    Only the holder of the turn collects devices, so a big claim cannot starve or deadlock with another.
    Before any wait, `make_room` must release the other claims of this process.
    """

    def __init__(self, devices: Sequence[str], count: int, run: str, make_room: Callable[[], object]) -> None:
        self._run = run
        self._locks: dict[str, socket.socket] = {}
        try:
            self._take(["turn"], 1, make_room)
            self._take(devices, count + 1, make_room)
            self._locks.pop("turn").close()
        except BaseException:
            self.release()
            raise
        self.devices = [device for device in devices if device in self._locks]

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].close()

    def _take(self, names: Sequence[str], total: int, make_room: Callable[[], object]) -> None:
        while True:
            for name in names:
                if len(self._locks) < total and name not in self._locks:
                    self._try(name)
            if len(self._locks) == total:
                return
            make_room()
            time.sleep(_POLL)

    def _try(self, name: str) -> None:
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0rankrun-gpu-{zlib.crc32(self._run.encode())}-{name[-64:]}")
        except OSError as error:
            lock.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            self._locks[name] = lock
