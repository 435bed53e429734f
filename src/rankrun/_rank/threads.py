"""Reads from Linux what each thread of this process is waiting for, and what is under way on its sockets.

gloo's threads are native, so Python knows nothing of them. The deadlock proof, the exit and the test ranks
all need to know whether one of them can still act.
"""

import ctypes
import os
import stat
import struct
import time
from typing import NamedTuple

from rankrun._base import kernel

PARKED = "parked"  # on a lock with no time-out, so that only another thread of this process can wake it
TIMED = "timed"  # on such a lock with a time-out
ASLEEP = "asleep"  # in any other system call
RUNNING = "running"

# The numbers of futex, and of restart_syscall, which continues a timed wait after a stop.
_CALLS = {"x86_64": (202, 219), "aarch64": (98, 128), "riscv64": (98, 128)}
_FUTEX, _RESTART = _CALLS.get(os.uname().machine, (None, None))
_FUTEX_COMMAND, _FUTEX_PRIVATE, _FUTEX_REALTIME = 127, 128, 256
_TIMESPEC = struct.Struct("qq")
_TCP, _TCP_INFO, _LISTENING, _FIONREAD = 6, 11, 10, 0x541B
# From struct tcp_info: unacked segments, bytes acked, bytes received, bytes not sent.
_COUNTERS = struct.Struct("24xI92xQQ8xI")


class Thread(NamedTuple):
    id: int
    name: str
    state: str
    switches: int  # grows whenever it has run
    argument: int = 0  # the first of its system call
    limit: tuple[int, int] = (0, 0)  # of a timed wait: the futex operation, and the address of its time


class Traffic(NamedTuple):
    moved: int  # bytes so far
    connections: int


def threads() -> list[Thread]:
    """Lists them all. Raises OSError where the kernel does not tell, or if a thread ends meanwhile."""
    return [thread(int(name)) for name in os.listdir("/proc/self/task")]


def main() -> Thread:
    return thread(os.getpid())


def thread(number: int) -> Thread:
    call = _read(f"task/{number}/syscall").split()
    status = dict(line.partition(":\t")[::2] for line in _read(f"task/{number}/status").splitlines())
    switches = sum(int(status.get(f"{kind}_ctxt_switches", 0)) for kind in ("voluntary", "nonvoluntary"))
    if len(call) < 7 or not status["State"].startswith("S") or not switches:
        return Thread(number, status["Name"], RUNNING, switches)
    code, first, operation, _, timeout = (int(word, 0) for word in call[:5])
    state = _state_in(code, operation, timeout)
    return Thread(number, status["Name"], state, switches, first, (operation, timeout))


def main_state() -> str:
    """Gives only the main thread's state, quickly, or nothing where the kernel does not tell.

    It keeps the GIL meanwhile. So that thread is RUNNING only in native code, and is TIMED in Python code.
    """
    text = ctypes.create_string_buffer(256)
    if (fd := kernel.libc.open(b"/proc/self/syscall", os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return ""
    kernel.libc.read(fd, text, ctypes.c_size_t(255))
    kernel.libc.close(fd)
    if len(call := text.value.split()) < 7:
        return RUNNING if call else ""
    return _state_in(int(call[0]), int(call[2], 0), int(call[4], 0))


def _state_in(code: int, operation: int, timeout: int) -> str:
    if code == _FUTEX and operation & _FUTEX_PRIVATE:
        return TIMED if timeout else PARKED
    return TIMED if code == _RESTART else ASLEEP


def time_left(waiter: Thread) -> float:
    """Returns the seconds after which a timed wait ends by itself, whoever set them and however."""
    operation, address = waiter.limit
    seconds, nanoseconds = _TIMESPEC.unpack(_peek(address, _TIMESPEC.size))
    if not operation & _FUTEX_COMMAND:  # only the plain wait takes a duration
        return float(seconds)
    now = time.time() if operation & _FUTEX_REALTIME else time.monotonic()
    return float(seconds + nanoseconds / 1e9 - now)


def awaited_port(waiter: Thread) -> int | None:
    """Returns the port at the other end of the socket that a thread polls or reads, if it does."""
    if waiter.state != ASLEEP:
        return None
    # poll takes a list that begins with the descriptor, where read and recv take the descriptor.
    is_address = waiter.argument >> 24
    fd = struct.unpack("i", _peek(waiter.argument, 4))[0] if is_address else waiter.argument
    name, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    if kernel.libc.getpeername(fd, name, ctypes.byref(size)):
        return None
    return int.from_bytes(name.raw[2:4], "big")


def traffic(poller: Thread) -> Traffic | None:
    """Sums up the sockets of a thread that sleeps in epoll_wait. Returns None if any bytes are under way."""
    total = connections = 0
    for line in _read(f"fdinfo/{poller.argument}").splitlines():
        if line.startswith("tfd:"):
            if (one := _traffic_on(int(line.split()[1]))) is None:
                return None
            total, connections = total + one.moved, connections + one.connections
    return Traffic(total, connections)


def _traffic_on(fd: int) -> Traffic | None:
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return Traffic(0, 0)
    # A socket object would be simpler, but may change the descriptor's blocking mode.
    info, size = ctypes.create_string_buffer(_COUNTERS.size), ctypes.c_uint(_COUNTERS.size)
    if kernel.libc.getsockopt(fd, _TCP, _TCP_INFO, info, ctypes.byref(size)) or size.value < _COUNTERS.size:
        return None
    if info.raw[0] == _LISTENING:
        return Traffic(0, 0)
    unacked, acked, received, unsent = _COUNTERS.unpack(info.raw)
    unread = ctypes.c_int(1)
    kernel.libc.ioctl(fd, ctypes.c_ulong(_FIONREAD), ctypes.byref(unread))
    return None if unacked or unsent or unread.value else Traffic(acked + received, 1)


def _peek(address: int, size: int) -> bytes:
    """Reads memory through the kernel, which gives an error and no crash if it has been freed meanwhile."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _read(path: str) -> str:
    with open(f"/proc/self/{path}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
