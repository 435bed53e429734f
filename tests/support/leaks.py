"""Finds what a test left behind, without any help from rankrun's own process tracking.

A process is ours if it descends from this one, carries our mark in its environment, or works in our
folder. The last two hold after setsid and reparenting, and none holds for other people's processes.
"""

import contextlib
import gc
import os
import time
from pathlib import Path

import psutil

from support.waiting import alive

MARK = "LEAK_CHECK_MARK"
PROMISED_SECONDS = 2.0

_exempt_processes = set()
_exempt_descriptors = set()


class Watch:
    """Remembers what exists now, so that only what comes later can count as a leak."""

    def __init__(self, folder, mark=None):
        self._folder, self._mark = Path(folder), mark or os.environ.get(MARK)
        self._pids, self._descriptors = set(psutil.pids()), _descriptors()

    def processes(self):
        """Ours that are new and alive."""
        found = []
        for pid in set(psutil.pids()) - self._pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process not in _exempt_processes and self._is_ours(process) and alive(process):
                    found.append(process)
        return found

    def end_leaked_processes(self):
        """Kill those that outlive the time that rankrun promises, and describe them."""
        deadline = time.monotonic() + PROMISED_SECONDS
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        descriptions = []
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                descriptions.append(f"process {process.pid}: {' '.join(process.cmdline())[:300]}")
                process.kill()
        return descriptions

    def leaked_descriptors(self):
        if _descriptors() - self._descriptors - _exempt_descriptors:
            gc.collect()  # a test's own pipes may sit in a cycle with a caught exception
        leaked = _descriptors() - self._descriptors - _exempt_descriptors
        return [f"descriptor {fd}: {target}" for fd, target in sorted(leaked)]

    def _is_ours(self, process):
        if Path(process.cwd()).is_relative_to(self._folder):
            return True
        if _link(f"/proc/{process.pid}/ns/pid") != _link("/proc/self/ns/pid"):
            return False  # a daemon of the test cluster, after a node's reboot
        if self._mark and process.environ().get(MARK) == self._mark:
            return True
        return any(parent.pid == os.getpid() for parent in process.parents())


@contextlib.contextmanager
def long_lived():
    """What starts inside may outlive the test. A fixture with a wider scope than a test needs none."""
    watch = Watch(os.devnull)
    try:
        yield
    finally:
        _exempt_processes.update(watch.processes())
        _exempt_descriptors.update(_descriptors() - watch._descriptors)


def _descriptors():
    found = set()
    for name in set(os.listdir("/dev/fd")) - {"0", "1", "2"}:  # pytest's capturing swaps these
        with contextlib.suppress(OSError):  # that of the listing itself is closed by now
            os.fstat(int(name))
            found.add((int(name), _link(f"/dev/fd/{name}")))
    return found


def _link(path):
    try:
        return os.readlink(path)
    except OSError:
        return ""
