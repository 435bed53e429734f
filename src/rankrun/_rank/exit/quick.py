"""Tells whether a forked rank can end without Python's finalization, which takes longer than a short job.

That frees every object and runs native destructors and exit handlers. Those of Python, torch and numpy
save nothing unless a file is open, so a rank may skip them if it has met no other native code.
"""

import ctypes
import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from rankrun._base import proc
from rankrun._rank.exit.finalizers import finalized_kinds
from rankrun._rank.link import AgentLink

_KNOWN = {"torch", "numpy", "rankrun", *sys.stdlib_module_names}
# Tools that come in this way write their results from an exit handler.
_INJECTORS = ("LD_PRELOAD", "LD_AUDIT", "CUDA_INJECTION64_PATH", "ROCP_TOOL_LIBRARIES", "HSA_TOOLS_LIB")


class _State:
    libraries: set[str] | None = None  # the template's
    modules: set[str] = set()  # noqa: RUF012  (those that have been judged)
    ruled_out = False


def watch() -> None:
    """Call as a template begins."""
    _State.ruled_out = any(map(os.environ.get, _INJECTORS))
    rule_out_by(ctypes, "_dlopen")


@contextmanager
def preloading(package: str) -> Iterator[None]:
    """Around each of a template's imports. The native code that torch or numpy loads counts as their own."""
    _judge_modules()
    before = _State.ruled_out
    yield
    if package in ("torch", "numpy"):
        _State.ruled_out, _State.modules = before, set(sys.modules)


def take_stock(*, has_other_packages: bool) -> None:
    """Call when a template has loaded everything, before it freezes its objects."""
    _judge_modules()
    _State.libraries = set(proc.libraries("self"))
    if has_other_packages and not _State.ruled_out:
        _State.ruled_out = any(not _is_known(kind.__module__) for kind in finalized_kinds())


def rule_out_by(owner: Any, name: str) -> None:
    """A process in which this function has been called gets Python's whole exit."""
    plain = getattr(owner, name)

    def noting(*args: Any, **kwargs: Any) -> Any:
        _State.ruled_out = True
        return plain(*args, **kwargs)

    setattr(owner, name, noting)


def loses_nothing(link: AgentLink) -> bool:
    if _State.libraries is None or _State.ruled_out:
        return False
    try:
        # What the standard library's own extensions link to is new code like any other.
        new = set(proc.libraries("self")) - _State.libraries
        return not _is_writing(link) and all("/lib-dynload/" in path for path in new)
    except OSError:
        return False


def _is_known(module: object) -> bool:
    return str(module).partition(".")[0] in _KNOWN


def _judge_modules() -> None:
    for name in sys.modules.keys() - _State.modules:
        module = sys.modules[name]
        file = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)) and not _is_known(name):
            _State.ruled_out = True
    _State.modules = set(sys.modules)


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
