"""What the kernel knows of this process's threads, and of gloo's sockets. Linux only."""

import ctypes
import os
import stat
import struct
from typing import NamedTuple

from rankrun import _kernel

PARKED = "parked"  # on a lock with no time-out, so that only another thread of this process can wake it
TIMED = "timed"  # on such a lock with a time-out
ASLEEP = "asleep"  # in any other system call
RUNNING = "running"

# The numbers of futex, and of restart_syscall, which continues a timed wait after a stop.
_CALLS = {"x86_64": (202, 219), "aarch64": (98, 128), "riscv64": (98, 128)}
_FUTEX, _RESTART = _CALLS.get(os.uname().machine, (None, None))
_FUTEX_PRIVATE = 128
_TCP, _TCP_INFO, _LISTENING, _FIONREAD = 6, 11, 10, 0x541B
# From struct tcp_info: unacked segments, bytes acked, bytes received, bytes not sent.
_COUNTERS = struct.Struct("24xI92xQQ8xI")


class Thread(NamedTuple):
    id: int
    name: str
    state: str
    switches: int  # grows whenever it has run
    argument: int = 0  # the first of its system call


def threads() -> list[Thread]:
    """Raises OSError where the kernel does not tell, or if a thread ends meanwhile."""
    return [thread(int(name)) for name in os.listdir("/proc/self/task")]


def thread(number: int) -> Thread:
    call = _read(f"task/{number}/syscall").split()
    status = dict(line.partition(":\t")[::2] for line in _read(f"task/{number}/status").splitlines())
    switches = sum(int(status.get(f"{kind}_ctxt_switches", 0)) for kind in ("voluntary", "nonvoluntary"))
    if len(call) < 7 or not status["State"].startswith("S") or not switches:
        return Thread(number, status["Name"], RUNNING, switches)
    code, first, operation, _, timeout = (int(word, 0) for word in call[:5])
    state = TIMED if code == _RESTART else ASLEEP
    if code == _FUTEX and operation & _FUTEX_PRIVATE:
        state = TIMED if timeout else PARKED
    return Thread(number, status["Name"], state, switches, first)


def traffic(poller: Thread) -> int | None:
    """The bytes so far on the sockets that a thread polls. None unless it is idle, and none are under way."""
    total = 0
    for line in _read(f"fdinfo/{poller.argument}").splitlines():
        if line.startswith("tfd:"):
            if (moved := _bytes_moved(int(line.split()[1]))) is None:
                return None
            total += moved
    return total


def _bytes_moved(fd: int) -> int | None:
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return 0
    # Not through a socket object, which may change the descriptor's blocking mode.
    info, size = ctypes.create_string_buffer(_COUNTERS.size), ctypes.c_uint(_COUNTERS.size)
    if _kernel.libc.getsockopt(fd, _TCP, _TCP_INFO, info, ctypes.byref(size)) or size.value < _COUNTERS.size:
        return None
    if info.raw[0] == _LISTENING:
        return 0
    unacked, acked, received, unsent = _COUNTERS.unpack(info.raw)
    unread = ctypes.c_int(1)
    _kernel.libc.ioctl(fd, ctypes.c_ulong(_FIONREAD), ctypes.byref(unread))
    return None if unacked or unsent or unread.value else int(acked + received)


def _read(path: str) -> str:
    with open(f"/proc/self/{path}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
