"""Whether a forked copy of this process can pass for a fresh rank, and what it takes to make it one."""

import gc
import os
import sys
import warnings
from typing import Any

from rankrun._base import proc
from rankrun._environ.job_variables import is_rank_variable
from rankrun._warm.shims.device_count import DeviceCounter

_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/", "/dev/infiniband/", "/dev/accel")


class ImportWatch:
    """Notes the variables that are asked of os.environ, which has no rank's own in a template."""

    def __init__(self) -> None:
        self.read: dict[str, None] = {}
        self._plain = type(os.environ)
        self._counter = DeviceCounter()

    def start(self) -> None:
        read = self.read

        class Watched(self._plain):  # type: ignore[name-defined,misc]
            def __getitem__(self, name: str) -> Any:
                read[name] = None
                return super().__getitem__(name)

            def items(self) -> Any:
                """A search for some prefix, and no use of each variable."""
                value_of = super().__getitem__
                return {name: value_of(name) for name in self}.items()

        os.environ.__class__ = Watched
        self._counter.start()

    def stop(self) -> None:
        os.environ.__class__ = self._plain
        self._counter.stop()

    def problem(self) -> str:
        """What has happened that a fork would get wrong, if anything."""
        if name := next(filter(is_rank_variable, self.read), None):
            return f"reads {name} when it is imported"
        if device := next((file for file in _open_files() if file.startswith(_DEVICES)), None):
            return f"opens {device}"
        return "leaves threads running" if _has_threads() else ""


def reseed_after_fork() -> None:
    """Give a forked rank its own copy of all that a new interpreter would have drawn at random."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if sympy_random := sys.modules.get("sympy.core.random"):
        sympy_random.seed()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
    if threading := sys.modules.get("threading"):
        threading.main_thread()._set_native_id()  # older Pythons leave it as the template's
    gc.enable()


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
