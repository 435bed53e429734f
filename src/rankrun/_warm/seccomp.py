"""Turns rules about system calls into a seccomp filter, and installs it with a handler for SIGSYS.

The standard library has no binding for seccomp, and a node need not have libseccomp. All that depends on the
CPU type is here; `sandbox` decides what is allowed.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

# Each call's name, its number on x86_64, and its number on aarch64, which lacks the older calls.
_TABLE = """
    access:21:- alarm:37:- arch_prctl:158:- brk:12:214 capget:125:90 chdir:80:49 clock_getres:229:114
    clock_gettime:228:113 clock_nanosleep:230:115 clone:56:220 clone3:435:435 close:3:57 dup:32:23 dup2:33:-
    dup3:292:24 epoll_create1:291:20 epoll_ctl:233:21 epoll_pwait:281:22 epoll_wait:232:- eventfd2:290:19
    exit:60:93 exit_group:231:94 faccessat:269:48 faccessat2:439:439 fadvise64:221:223 fchdir:81:50
    fcntl:72:25 fgetxattr:193:10 flistxattr:196:13 fstat:5:80 fstatfs:138:44 futex:202:98
    get_mempolicy:239:236 getcpu:309:168 getcwd:79:17 getdents:78:- getdents64:217:61 getegid:108:177
    geteuid:107:175 getgid:104:176 getgroups:115:158 getitimer:36:102 getpeername:52:205 getpgid:121:155
    getpgrp:111:- getpid:39:172 getppid:110:173 getpriority:140:141 getrandom:318:278 getresgid:120:150
    getresuid:118:148 getrlimit:97:163 getrusage:98:165 getsid:124:156 getsockname:51:204 gettid:186:178
    gettimeofday:96:169 getuid:102:174 getxattr:191:8 ioctl:16:29 kill:62:129 lgetxattr:192:9
    listxattr:194:11 llistxattr:195:12 lseek:8:62 lstat:6:- madvise:28:233 mbind:237:235 membarrier:324:283
    mincore:27:232 mkdir:83:- mkdirat:258:34 mlock:149:228 mmap:9:222 mprotect:10:226 mremap:25:216
    munlock:150:229 munmap:11:215 nanosleep:35:101 newfstatat:262:79 open:2:- openat:257:56 pipe:22:-
    pipe2:293:59 poll:7:- prctl:157:167 pread64:17:67 preadv:295:69 preadv2:327:286 prlimit64:302:261
    read:0:63 readlink:89:- readlinkat:267:78 readv:19:65 recvfrom:45:207 restart_syscall:219:128
    rseq:334:293 rt_sigaction:13:134 rt_sigpending:127:136 rt_sigprocmask:14:135 rt_sigreturn:15:139
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 sched_getaffinity:204:123
    sched_getparam:143:121 sched_getscheduler:145:120 sched_setaffinity:203:122 sched_yield:24:124
    seccomp:317:277 sendto:44:206 set_mempolicy:238:237 set_robust_list:273:99 set_tid_address:218:96
    setitimer:38:103 setpriority:141:140 setrlimit:160:164 sigaltstack:131:132 socket:41:198
    socketpair:53:199 stat:4:- statfs:137:43 statx:332:291 sysinfo:99:179 tgkill:234:131 time:201:-
    times:100:153 umask:95:166 uname:63:160 write:1:64 writev:20:66
"""


class Cpu(NamedTuple):
    """What the kernel's interface looks like on one type of CPU."""

    audit_id: int
    numbers: dict[str, int]
    # Where a signal's ucontext_t keeps the registers of a call and the signal mask, counted in words.
    arguments: tuple[int, ...]
    result: int
    mask: int


def _numbers(column: int) -> dict[str, int]:
    rows = (entry.split(":") for entry in _TABLE.split())
    return {row[0]: int(row[column]) for row in rows if row[column] != "-"}


CPUS = {
    "x86_64": Cpu(0xC000003E, _numbers(1), (13, 14, 17, 7, 5), 18, 37),  # rdi, rsi, rdx, r10, r8; rax
    "aarch64": Cpu(0xC00000B7, _numbers(2), (23, 24, 25, 26, 27), 23, 5),  # x0 to x4; x0
}
_CPU = CPUS.get(os.uname().machine) if sys.platform == "linux" and sys.maxsize > 2**32 else None
_NAMES = {number: name for name, number in _CPU.numbers.items()} if _CPU else {}

# Classic BPF. A comparison skips one of two counts of instructions, which are a byte each.
_instruction = struct.Struct("HBBI").pack
_LOAD, _SKIP, _IF_EQUAL, _IF_BITS, _RETURN = 0x20, 0x05, 0x15, 0x45, 0x06
_ALLOW, _FAIL, _TRAP = 0x7FFF0000, 0x50000, 0x30000
_NUMBER_AT, _CPU_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data

_SET_DUMPABLE, _SET_NO_NEW_PRIVS = 4, 38
_SET_MODE_FILTER, _ALL_THREADS = 1, 1
_SA_SIGINFO, _SA_NODEFER = 4, 0x40000000
_RAISED_BY_SECCOMP = 1

_libc = ctypes.PyDLL(None, use_errno=True)
# Makes a handler for SIGSYS of a function, which gets the signal, its siginfo_t and its ucontext_t.
Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_ulong))


class ArgumentTest(NamedTuple):
    """A condition on 32 bits of an argument: whether the comparison holds for any of the values."""

    offset: int
    comparison: int
    values: Collection[int]
    wanted: bool


class Rule(NamedTuple):
    """Lets the named calls through, or fails them with `error`, if they pass all the tests of one case."""

    names: str
    cases: list[list[ArgumentTest]]
    error: int = 0


def among(argument: int, values: Collection[int]) -> ArgumentTest:
    """Tests that an `int` argument is one of the values."""
    return ArgumentTest(8 * argument, _IF_EQUAL, values, True)


def outside(argument: int, values: Collection[int]) -> ArgumentTest:
    """Tests that an `int` argument is none of the values."""
    return ArgumentTest(8 * argument, _IF_EQUAL, values, False)


def bits(argument: int, mask: int) -> ArgumentTest:
    """Tests that an argument has one of the mask's bits set."""
    return ArgumentTest(8 * argument, _IF_BITS, [mask], True)


def null(argument: int) -> list[ArgumentTest]:
    """Tests that all 64 bits of an argument are zero."""
    return [ArgumentTest(8 * argument + half, _IF_EQUAL, [0], True) for half in (0, 4)]


def assemble(rules: list[Rule], cpu: Cpu) -> bytes:
    """Returns a filter that raises SIGSYS for each call that no rule lets through."""
    trap = _instruction(_RETURN, 0, 0, _TRAP)
    code = [_instruction(_LOAD, 0, 0, _CPU_AT), _instruction(_IF_EQUAL, 1, 0, cpu.audit_id), trap]
    code.append(_instruction(_LOAD, 0, 0, _NUMBER_AT))
    for names, cases, error in rules:
        body = [step for tests in cases for step in _case(tests, _FAIL | error if error else _ALLOW)] + [trap]
        numbers = [cpu.numbers[name] for name in names.split() if name in cpu.numbers]
        code += [*_any_of(_IF_EQUAL, numbers, 1), _instruction(_SKIP, 0, 0, len(body)), *body]
    return b"".join([*code, trap])


def _case(tests: list[ArgumentTest], verdict: int) -> list[bytes]:
    """Returns code that gives the verdict if all the tests pass, and otherwise goes on after its own end."""
    code = [_instruction(_RETURN, 0, 0, verdict)]
    for offset, comparison, values, wanted in reversed(tests):
        if wanted:
            check = [*_any_of(comparison, values, 1), _instruction(_SKIP, 0, 0, len(code))]
        else:
            check = _any_of(comparison, values, len(code))
        code = [_instruction(_LOAD, 0, 0, _ARGUMENTS_AT + offset), *check, *code]
    return code


def _any_of(comparison: int, values: Collection[int], skip: int) -> list[bytes]:
    """Returns code that skips that many instructions after its end if the comparison holds for a value."""
    farthest = len(values) - 1 + skip
    if farthest > 255:
        raise OSError(errno.E2BIG, "too many values for a seccomp filter")
    return [_instruction(comparison, farthest - index, 0, value) for index, value in enumerate(values)]


def install(rules: list[Rule], handler: Any) -> None:
    """Applies the rules to this process for good. The caller must keep the `Handler` alive."""
    if _CPU is None:
        raise OSError(errno.ENOSYS, "seccomp is used only on Linux for x86_64 and aarch64")
    code = ctypes.create_string_buffer(assemble(rules, _CPU))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    # A finalizer that runs inside the handler may make a call that is held back too.
    action = struct.pack("P128xiP", ctypes.cast(handler, ctypes.c_void_p).value, _SA_SIGINFO | _SA_NODEFER, 0)
    _check(_libc.sigaction(signal.SIGSYS, action, None))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGSYS])
    # A limit of zero would not do: the kernel ignores it where cores are piped to a program.
    _check(_libc.prctl(_SET_DUMPABLE, *_words(0, 0, 0, 0)))
    _check(_libc.prctl(_SET_NO_NEW_PRIVS, *_words(1, 0, 0, 0)))
    _check(_libc.syscall(*_words(_CPU.numbers["seccomp"], _SET_MODE_FILTER, _ALL_THREADS), program))


def _words(*values: int) -> list[ctypes.c_ulong]:
    return [ctypes.c_ulong(value) for value in values]


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class HeldCall:
    """The system call in place of which the handler runs. Its name is empty if it is not in the table."""

    def __init__(self, details: Any, context: Any) -> None:
        assert _CPU is not None
        self._context, self._cpu = context, _CPU
        _, _, reason, _, _, _, self._number, _ = details[:8]
        self.name = _NAMES.get(self._number, "") if reason == _RAISED_BY_SECCOMP else ""
        self.arguments: list[int] = [context[index] for index in _CPU.arguments]

    def make(self, sixth: int) -> None:
        """Makes the call with that sixth argument, and hands its result to the code that was interrupted."""
        result = _libc.syscall(*_words(self._number, *self.arguments, sixth))
        self._context[self._cpu.result] = -ctypes.get_errno() if result == -1 else result

    def mask_without_sigsys(self) -> None:
        """Does what this rt_sigprocmask asks, to the mask that the kernel restores after the handler."""
        new, old = (ctypes.cast(address, ctypes.POINTER(ctypes.c_ulong)) for address in self.arguments[1:3])
        before = self._context[self._cpu.mask]
        wanted = new[0] | (before if self.arguments[0] == signal.SIG_BLOCK else 0)
        self._context[self._cpu.mask] = wanted & ~(1 << signal.SIGSYS - 1)
        self._context[self._cpu.result] = 0
        old[0] = before
