"""Tells whether a forked rank can end without Python's finalization, which takes longer than a short job.

Finalization frees every object and runs native destructors and exit handlers. Those of Python, torch and
numpy save nothing unless a file is open, so a rank may skip them if it has met no other native code.
"""

import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES

from rankrun._base import proc
from rankrun._rank.exit.finalizers import finalized_kinds
from rankrun._rank.link import AgentLink

_KNOWN = {"torch", "numpy", "rankrun", *sys.stdlib_module_names}
# Tools that come in this way write their results from an exit handler.
_INJECTORS = ("LD_PRELOAD", "LD_AUDIT", "CUDA_INJECTION64_PATH", "ROCP_TOOL_LIBRARIES", "HSA_TOOLS_LIB")


class _Seen:
    """What the template has met, which its ranks inherit and add to."""

    libraries: set[str] | None = None  # the template's; a cold rank has none, and never ends quickly
    modules: set[str] = set()  # noqa: RUF012  (those that have been judged)
    ruled_out = False


def begin() -> None:
    """Starts the record, as a template begins."""
    _Seen.ruled_out = any(map(os.environ.get, _INJECTORS))


def rule_out() -> None:
    """Gives this process, and any that it forks, Python's whole exit."""
    _Seen.ruled_out = True


@contextmanager
def preloading(package: str) -> Iterator[None]:
    """Wraps one of a template's imports, so that what torch or numpy loads counts as their own code."""
    _judge_modules()
    before = _Seen.ruled_out
    yield
    if package in ("torch", "numpy"):
        _Seen.ruled_out, _Seen.modules = before, set(sys.modules)


def take_stock(*, has_other_packages: bool) -> None:
    """Notes what a template has loaded. Call it after the last import, before the objects are frozen."""
    _judge_modules()
    _Seen.libraries = set(proc.libraries("self"))
    if has_other_packages and not _Seen.ruled_out:
        _Seen.ruled_out = any(not _is_known(kind.__module__) for kind in finalized_kinds())


def loses_nothing(link: AgentLink) -> bool:
    """Whether this rank may skip finalization, once it has called every __del__."""
    if _Seen.libraries is None or _Seen.ruled_out:
        return False
    try:
        # What the standard library's own extensions link to is new code like any other.
        new = set(proc.libraries("self")) - _Seen.libraries
        return not _is_writing(link) and all("/lib-dynload/" in path for path in new)
    except OSError:
        return False


def _is_known(module: object) -> bool:
    return str(module).partition(".")[0] in _KNOWN


def _judge_modules() -> None:
    """Rules out the quick exit if a module that is new since the last call is an unknown extension."""
    for name in sys.modules.keys() - _Seen.modules:
        module = sys.modules[name]
        file = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)) and not _is_known(name):
            _Seen.ruled_out = True
    _Seen.modules = set(sys.modules)


def _is_writing(link: AgentLink) -> bool:
    """Whether a file that has a name, or a pipe to another process, is open for writing."""
    written, read = set(), set()
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2}:
        try:
            status, access = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError:
            continue  # the listing's own
        is_pipe = stat.S_ISFIFO(status.st_mode)
        if is_pipe and access == os.O_RDONLY:
            read.add((status.st_dev, status.st_ino))
        elif access != os.O_RDONLY and (is_pipe or (stat.S_ISREG(status.st_mode) and status.st_nlink)):
            written.add((status.st_dev, status.st_ino))
    return bool(written - read - link.streams)
