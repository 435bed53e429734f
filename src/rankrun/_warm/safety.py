"""Tells whether a forked copy of this process can pass for a fresh rank, and does what it takes to be one."""

import gc
import os
import stat
import sys
import warnings
from collections.abc import Collection

from rankrun._base import proc
from rankrun._environ.job_variables import NEW_FOR_EACH_JOB
from rankrun._warm import generators
from rankrun._warm.shims import thread_id

_stat = os.stat  # with no spy on it
_STATELESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_DEVICES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri/", "/dev/infiniband/", "/dev/accel")


def gauge() -> tuple[int, int, int]:
    """Returns the count of threads, the lowest free descriptor and whether it has children, all cheaply."""
    free = os.dup(0)
    os.close(free)
    return _stat("/proc/self/task").st_nlink, free, _has_children()


def open_files() -> dict[int, str]:
    links = {int(fd): f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")}
    return {fd: os.readlink(link) for fd, link in links.items() if os.path.islink(link)}


def problem(known: dict[int, str] | None = None) -> str:
    """Says what this process has that a fork would get wrong, if anything.

    With `known`, a child counts too, and so does any other open file, whose position ranks would share.
    """
    files = open_files()
    if device := next((file for file in files.values() if file.startswith(_DEVICES)), None):
        return f"opens {device}"
    for fd, file in files.items() if known is not None else ():
        if file not in (known or {}).values() and file not in _STATELESS:
            return f"keeps {file if stat.S_ISREG(os.fstat(fd).st_mode) else 'a socket or pipe'} open"
    if known is not None and _has_children():
        return "leaves a process running"
    return "leaves threads running" if _has_threads() else ""


def job_problem(read: Collection[str]) -> str:
    """Says so if one of these variables would make a template useless for the next job."""
    return next((f"reads {name} when it is imported" for name in NEW_FOR_EACH_JOB if name in read), "")


def _has_children() -> bool:
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def fork_quietly() -> int:
    """Forks without Python's warning of other threads, which are OpenBLAS's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def reseed_after_fork() -> None:
    """Gives a forked rank its own copy of all that a new interpreter would have drawn at random."""
    for name in generators.MODULES[1:]:  # Python sees to its own
        generators.reseed(name)
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
    thread_id.renew()
    gc.enable()  # the template had it off


def _has_threads() -> bool:
    if len(proc.threads("self")) == 1:
        return False
    # OpenBLAS ends its pool before any fork and restarts it on demand, so try one and count again.
    if (pid := fork_quietly()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(proc.threads("self")) > 1
