"""The system calls for namespaces that `os` lacks before Python 3.12."""

import ctypes
import os

NAMESPACES = {"ipc": 0x08000000, "uts": 0x04000000, "net": 0x40000000, "pid": 0x20000000, "mnt": 0x00020000}

_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_SET_PARENT_DEATH_SIGNAL = 1
_PIDFD_OPEN = 434  # on every architecture
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def join(pid: int) -> None:
    """Move into the namespaces of `pid`. Only children are born into its PID namespace."""
    # Opened first, because the last one changes what /proc shows.
    handles = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in NAMESPACES]
    for handle in handles:
        _check(_libc.setns(handle, 0), "setns")
        os.close(handle)


def unshare() -> None:
    """Move into new namespaces, whose mounts do not show in the old ones."""
    _check(_libc.unshare(sum(NAMESPACES.values())), "unshare")
    _mount("none", "/", "none", _RECURSIVE | _PRIVATE)


def mount(kind: str, target: str) -> None:
    _mount(kind, target, kind, 0)


def bind(source: str, target: str) -> None:
    _mount(source, target, "none", _BIND)


def _mount(source: str, target: str, kind: str, flags: int) -> None:
    result = _libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)
    _check(result, f"mount {target}")


def pidfd_open(pid: int) -> int:
    """conda's Python is built without it."""
    fd = _libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))
    _check(fd, "pidfd_open")
    return fd


def die_with_parent() -> None:
    _check(_libc.prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(9)), "prctl")
