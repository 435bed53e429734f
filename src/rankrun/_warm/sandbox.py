"""Ends a scout at its first system call that could have an effect, whether Python or native code makes it.

A scout runs the start of the program an extra time, which nobody must be able to notice. So a seccomp filter
lets through only the calls that `_rules` lists, and raises SIGSYS in place of any other.

A filter sees a call's numbers, but not what a path names, and merely opening a FIFO wakes its writer. So each
`open` raises SIGSYS too, and the handler looks at the file, then either makes the call itself or ends the
process. That leaves descriptors of two kinds. One that the scout made is a read-only file, /dev/null or its
own pipe, so any use of it is harmless. An inherited one shares its data, offset and flags with others.

This guards against ordinary programs, not hostile ones. Two things are left to the caller:

- A deadline. A scout may compute or wait for a lock for ever, and so may the handler, which needs the GIL.
- Memory that was mapped shared and writable beforehand, since writing to it takes no system call.
"""

import ctypes
import errno
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable, Collection
from typing import Any

from rankrun._warm import seccomp
from rankrun._warm.seccomp import Rule, among, bits, outside

STOPPED = 128 + signal.SIGSYS

# These only look, or change nothing but the process itself.
_HARMLESS = """
    brk munmap mremap mprotect mincore mlock munlock mbind get_mempolicy set_mempolicy membarrier
    futex sched_yield set_robust_list set_tid_address rseq arch_prctl restart_syscall exit exit_group
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr fadvise64 getcwd chdir fchdir umask
    rt_sigreturn rt_sigpending sigaltstack alarm getitimer setitimer
    clock_gettime clock_getres gettimeofday time times getrusage getrandom uname sysinfo getcpu
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    capget getrlimit setrlimit getpriority sched_getaffinity sched_getparam sched_getscheduler
    sched_get_priority_min sched_get_priority_max
    pipe pipe2 eventfd2 epoll_create1 socketpair getsockname getpeername
"""
# The handler puts this in the sixth argument of a call that it has checked. None of those calls has six.
_CHECKED = 0x5C0A7ED1

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NULL = os.makedev(1, 3)
_ENDLESS = {os.makedev(1, minor) for minor in (5, 8, 9)}  # zero, random and urandom

# The kernel's constants, which are the same on both CPU types.
_AT_FDCWD = -100
_CLONE_THREAD = 0x10000
_MAP_ANONYMOUS = 0x20
_MADV_OUTWARD = (9, 100, 101)  # REMOVE, HWPOISON, SOFT_OFFLINE
_FIONBIO = 0x5421
# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, FIONREAD, FIONCLEX, FIOCLEX
_HARMLESS_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5450, 0x5451)
# SET_PDEATHSIG, GET_PDEATHSIG, GET_DUMPABLE, SET_NAME, GET_NAME, CAPBSET_READ, SET_THP_DISABLE,
# GET_THP_DISABLE, SVE_GET_VL, SME_GET_VL, GET_AUXV, SET_VMA
_HARMLESS_PRCTLS = (1, 2, 3, 15, 16, 23, 41, 42, 51, 64, 0x41555856, 0x53564D41)

_last_words: list[Callable[[str], object]] = []


def enter(writable: Collection[int], last_words: Callable[[str], object] | None = None) -> None:
    """From now on this process ends, silently, with exit status STOPPED at the first system call that could
    have an effect. Raises OSError where the kernel or the CPU type cannot do that.

    Of the descriptors that are open now, it may write to `writable`, and read none. A thread of native code
    can still block SIGSYS. Then the kernel kills the process with that signal instead, without a core dump.
    `last_words` is called before the end, with the name of the call.
    """
    _last_words[:] = [last_words] if last_words else []
    seccomp.install(_rules(_open_descriptors(), set(writable)), _HANDLER)
    sys.dont_write_bytecode = True  # or the import of an edited module would be an effect


def _open_descriptors() -> set[int]:
    # The listing shows its own descriptor too, which is closed by now.
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")}


def _rules(inherited: set[int], writable: set[int]) -> list[Rule]:
    """Returns what is allowed: the names of some calls, then each set of conditions that is enough."""
    pid = os.getpid()
    own = outside(0, inherited)
    # What may not be written may not be copied either, or the copy would pass for the scout's own.
    may_write = outside(0, inherited - writable)
    return [
        Rule(_HARMLESS, [[]]),
        Rule("read readv pread64 preadv preadv2 getdents getdents64 recvfrom epoll_ctl", [[own]]),
        Rule("write writev dup", [[may_write]]),
        Rule("close", [[outside(0, writable)]]),
        Rule("dup2 dup3", [[may_write, outside(1, writable)]]),
        Rule("lseek", [[own], [*seccomp.null(1), among(2, [os.SEEK_CUR])]]),
        Rule("sendto", [[own, *seccomp.null(4)]]),  # with no address, it reaches only the pair's other end
        Rule("mmap", [[bits(3, _MAP_ANONYMOUS)], [outside(4, inherited)]]),
        Rule("madvise", [[outside(2, _MADV_OUTWARD)]]),
        Rule("ioctl", [[among(1, _HARMLESS_IOCTLS)], [own, among(1, [_FIONBIO])]]),
        Rule(
            "fcntl",
            [
                [among(1, [fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL])],
                [may_write, among(1, [fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC])],
                [own, among(1, [fcntl.F_SETFL])],
            ],
        ),
        Rule("poll", [[among(2, [0])]]),  # with no time to wait
        Rule("epoll_wait epoll_pwait", [[own, among(3, [0])]]),
        Rule("clone", [[bits(0, _CLONE_THREAD)]]),
        Rule("clone3", [[]], errno.ENOSYS),  # its flags are behind a pointer, and libc falls back on clone
        Rule("rt_sigaction", [[outside(0, [signal.SIGSYS])], seccomp.null(1)]),
        # libc blocks all signals before it spawns a process, so the handler steps in to leave SIGSYS out. A
        # thread that starts or ends does not ask for the old mask, and must not be made to wait for the GIL.
        Rule("rt_sigprocmask", [[among(0, [signal.SIG_UNBLOCK])], seccomp.null(1), seccomp.null(2)]),
        Rule("kill tgkill", [[among(0, [pid])]]),
        Rule("prlimit64", [[among(0, [0, pid])]]),
        Rule("setpriority", [[among(0, [os.PRIO_PROCESS]), among(1, [0, pid])]]),
        Rule("prctl", [[among(0, _HARMLESS_PRCTLS)]]),
        Rule("open openat sched_setaffinity nanosleep clock_nanosleep", [[among(5, [_CHECKED])]]),
    ]


def _on_trap(_signal: int, details: Any, context: Any) -> None:
    """Makes a call that the filter held back, if a closer look shows it harmless, or ends the process."""
    made = False
    try:
        call = seccomp.HeldCall(details, context)
        if call.name == "rt_sigprocmask":
            call.mask_without_sigsys()
            made = True
        elif _is_harmless(call.name, call.arguments):
            call.make(sixth=_CHECKED)
            made = True
        elif _last_words:
            _last_words.pop()(call.name)
    finally:  # ctypes would swallow an exception, and the program would go on as if the call had been made
        if not made:
            os._exit(STOPPED)


_HANDLER = seccomp.Handler(_on_trap)


def _is_harmless(name: str, arguments: list[int]) -> bool:
    if name == "open":
        return _may_open(_AT_FDCWD, *arguments[:2])
    if name == "openat":
        return _may_open(ctypes.c_int(arguments[0]).value, *arguments[1:3])
    if name == "sched_setaffinity":  # OpenMP pins its threads by their ids
        thread = ctypes.c_int(arguments[0]).value
        return thread == 0 or os.path.exists(f"/proc/self/task/{thread}")
    if name in ("nanosleep", "clock_nanosleep"):  # MKL yields with sleep(0) while it counts the cores
        time = ctypes.cast(arguments[0 if name == "nanosleep" else 2], ctypes.POINTER(ctypes.c_long))
        return not any(time[:2])
    return False


def _may_open(folder: int, address: int, flags: int) -> bool:
    path = ctypes.c_char_p(address).value or b""
    try:
        file = os.stat(path, dir_fd=folder)
    except OSError:
        return not flags & _WRITES  # the open will fail likewise
    if not stat.S_ISCHR(file.st_mode):
        return not flags & _WRITES and (stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode))
    if file.st_rdev == _NULL:
        # By way of a link it may be /dev/stdin, where the real rank finds other input.
        return stat.S_ISCHR(os.lstat(path, dir_fd=folder).st_mode)
    return file.st_rdev in _ENDLESS and not flags & _WRITES
