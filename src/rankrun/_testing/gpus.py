"""Shares out the GPUs among the workers of one pytest-xdist run."""

import errno
import socket
import time
import zlib
from collections.abc import Callable, Sequence

_POLL = 0.02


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
