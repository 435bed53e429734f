"""Tells whether a forked copy of this process can pass for a fresh rank, and does what it takes to be one."""

import gc
import os
import sys
import warnings

from rankrun._base import proc
from rankrun._environ.job_variables import is_rank_variable
from rankrun._warm.shims import import_spies, thread_id
from rankrun._warm.shims.device_count import DeviceCounter

_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/", "/dev/infiniband/", "/dev/accel")


class ImportWatch:
    """Watches imports for what a fork would get wrong, such as reading a variable that only a rank has."""

    def __init__(self) -> None:
        self.read: dict[str, None] = {}  # the variables that were asked for, in order
        self._counter = DeviceCounter()

    def start(self) -> None:
        self._stop_noting = import_spies.note_variables(self.read)
        self._counter.start()

    def stop(self) -> None:
        self._stop_noting()
        self._counter.stop()

    def problem(self) -> str:
        """Says what has happened that a fork would get wrong, if anything."""
        if name := next(filter(is_rank_variable, self.read), None):
            return f"reads {name} when it is imported"
        if device := next((file for file in _open_files() if file.startswith(_DEVICES)), None):
            return f"opens {device}"
        return "leaves threads running" if _has_threads() else ""


def reseed_after_fork() -> None:
    """Gives a forked rank its own copy of all that a new interpreter would have drawn at random."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if sympy_random := sys.modules.get("sympy.core.random"):
        sympy_random.seed()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
    thread_id.renew()
    gc.enable()  # the template had it off


def _open_files() -> list[str]:
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    return [os.readlink(link) for link in links if os.path.islink(link)]


def _has_threads() -> bool:
    if len(proc.threads("self")) == 1:
        return False
    # OpenBLAS ends its pool before any fork and restarts it on demand, so try one and count again.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(proc.threads("self")) > 1
