"""Wraps the Linux process controls that Python does not. On other systems they do nothing."""

import ctypes
import os
import signal
import sys

from rankrun._base import proc

LINUX = sys.platform == "linux"
# Makes a rank print its threads. Programs use SIGUSR1 and SIGUSR2 for themselves.
DUMP_SIGNAL: int = signal.SIGRTMIN + 9 if sys.platform == "linux" else signal.SIGXFSZ

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36

# PyDLL keeps the GIL during a call, so no Python thread runs while the C library exits.
libc = ctypes.PyDLL(None)


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, so that none escapes."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent, whose pid is given, ends."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before the request
        os.kill(os.getpid(), signal.SIGKILL)


def set_command_line(words: list[str]) -> None:
    """Changes what ps shows, as far as the room that the first command line took allows."""
    fields = proc.stat_fields("self")  # 48 and 49 are the addresses at which the arguments start and end
    if len(fields) > 49 and (room := int(fields[49]) - int(fields[48])) > 0:
        text = b"\0".join(map(os.fsencode, words))[: room - 1]
        ctypes.memmove(int(fields[48]), text.ljust(room, b"\0"), room)


def _prctl(option: int, value: int) -> None:
    if LINUX:
        libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
