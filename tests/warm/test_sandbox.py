"""A scout ends at its first effect, with nothing changed, and runs through what is harmless."""

import contextlib
import errno
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tty
from pathlib import Path

import psutil
import pytest

from rankrun._warm import sandbox, seccomp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="seccomp is Linux's")

STOPPED = (sandbox.STOPPED, "")
THROUGH = (0, "")


@contextlib.contextmanager
def template(kind):
    command = [sys.executable, "-u", str(Path(__file__).parent / "programs/sandboxed.py"), kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture(scope="module")
def loaded():
    with template("loaded") as process:
        yield process


@pytest.fixture(scope="module")
def bare():
    with template("bare") as process:
        yield process


@pytest.fixture
def scout(loaded, tmp_path):
    """Runs `before` and then, in the sandbox, `code`. Returns the exit code and all that was printed."""
    (tmp_path / "old").write_text("content")
    (tmp_path / "folder").mkdir()

    def run(code, before="", sandboxed=True, parent=loaded):
        request = {"folder": str(tmp_path), "before": before, "code": code, "sandboxed": sandboxed}
        print(json.dumps(request), file=parent.stdin, flush=True)
        status, output = json.loads(parent.stdout.readline())
        assert not os.WCOREDUMP(status)
        return os.waitstatus_to_exitcode(status), output

    return run


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def table(cases):
    """Each case is the code, or what runs before the sandbox and the code."""
    rows = {name: ("", case) if isinstance(case, str) else case for name, case in cases.items()}
    marks = {name: [pytest.mark.torch, pytest.mark.slow] if "torch" in name else [] for name in rows}
    rows = [pytest.param(*row, id=name, marks=marks[name]) for name, row in rows.items()]
    return pytest.mark.parametrize(("before", "code"), rows)


INHERITED = "fd = os.open('old', os.O_RDWR)"
CHANGES = {
    "create": "open('new', 'w')",
    "append": "open('old', 'ab', 0).write(b'x')",
    "caught": "try: open('new', 'w')\nexcept BaseException: pass",
    "create read-only": "os.open('new', os.O_RDONLY | os.O_CREAT)",
    "truncate read-only": "os.open('old', os.O_RDONLY | os.O_TRUNC)",
    "relative to a descriptor": "os.open('new', os.O_CREAT, dir_fd=os.open('folder', os.O_RDONLY))",
    "truncate": "os.truncate('old', 0)",
    "mkdir": "os.mkdir('new')",
    "rmdir": "os.rmdir('folder')",
    "unlink": "os.unlink('old')",
    "rename": "os.rename('old', 'new')",
    "link": "os.link('old', 'new')",
    "symlink": "os.symlink('old', 'new')",
    "mkfifo": "os.mkfifo('new')",
    "chmod": "os.chmod('old', 0o700)",
    "fchmod": "os.fchmod(os.open('old', os.O_RDONLY), 0o700)",
    "utime": "os.utime('old', (1, 1))",
    "fopen": "libc.fopen(b'new', b'w')",
    "creat": "libc.creat(b'new', 0o600)",
    "with the GIL held": "ctypes.PyDLL(None).mkdir(b'new', 0o700)",
    "in a thread": "t = threading.Thread(target=os.mkdir, args=['new']); t.start(); t.join()",
    "in an older thread": (
        "go = threading.Event()\n"
        "t = threading.Thread(target=lambda: go.wait() and os.mkdir('new')); t.start()",
        "go.set(); t.join()",
    ),
    "in a native thread": (
        "t = ctypes.c_ulong(); name = b'old'",
        "libc.pthread_create(ctypes.byref(t), None, libc.unlink, name); libc.pthread_join(t, None)",
    ),
    "torch.save": ("import torch", "torch.save(torch.ones(3), 'new')"),
    "h5py": "h5py.File('new', 'w')",
    "tofile": "numpy.ones(3).tofile('new')",
    "memmap": "numpy.memmap('old', mode='r+')[0] = 1",
    "sqlite3": "sqlite3.connect('new').execute('create table t (a)')",
    "subprocess": "subprocess.run(['touch', 'new'])",
    "system": "os.system('touch new')",
    "posix_spawn": "os.waitpid(os.posix_spawnp('touch', ['touch', 'new'], os.environ), 0)",
    "exec": "os.execvp('touch', ['touch', 'new'])",
    "inherited write": (INHERITED, "os.write(fd, b'x')"),
    "inherited pwrite": (INHERITED, "os.pwrite(fd, b'x', 0)"),
    "inherited mmap": (
        INHERITED,
        "libc.mmap.restype = ctypes.c_void_p\n"
        "ctypes.memset(libc.mmap(None, 1, 3, mmap.MAP_SHARED, fd, 0), 1, 1)",
    ),
    "inherited dup": (INHERITED, "os.write(os.dup(fd), b'x')"),
    "inherited dup2": (INHERITED, "os.dup2(fd, 1); os.write(1, b'x')"),
    "inherited as a closed number": (
        INHERITED,
        "os.close(1); os.write(fcntl.fcntl(fd, fcntl.F_DUPFD, 1), b'x')",
    ),
    "inherited by name": (INHERITED, "open(f'/dev/fd/{fd}', 'w')"),
    "faulthandler": "faulthandler.enable(); os.mkdir('new')",
    "SIGSYS handled": "signal.signal(signal.SIGSYS, print); os.mkdir('new')",
    "SIGSYS ignored": "signal.signal(signal.SIGSYS, signal.SIG_IGN); os.mkdir('new')",
    "SIGSYS blocked": "signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals()); os.mkdir('new')",
    "SIGSYS blocked before": ("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGSYS])", "os.mkdir('new')"),
}


@table(CHANGES)
def test_a_change_of_files_stops_it(scout, tmp_path, before, code):
    untouched = contents(tmp_path)
    assert scout(code, before) == STOPPED
    assert contents(tmp_path) == untouched
    assert scout(code, before, sandboxed=False) == THROUGH
    assert contents(tmp_path) != untouched


OTHER_EFFECTS = {
    "fork": "os.fork()",
    "flock": "fcntl.flock(open('old'), fcntl.LOCK_EX)",
    "lockf": "fcntl.lockf(open('old'), fcntl.LOCK_SH)",
    "socket": "socket.socket()",
    "a pair's message to an address": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', 'new')",
    "stdin": "sys.stdin.read()",
    "native stdin": "libc.getchar()",
    "a copy of stdin": "os.read(os.dup(0), 1)",
    "stdin by name": "libc.fopen(b'/dev/stdin', b'r')",
    "inherited read": (INHERITED, "os.read(fd, 1)"),
    "inherited seek": (INHERITED, "os.lseek(fd, 1, os.SEEK_CUR)"),
    "inherited flags": (INHERITED, "os.set_blocking(fd, False)"),
    "inherited epoll": ("poller = select.epoll()", "poller.register(os.pipe()[0])"),
    "inherited pipe by name": ("fd, _ = os.pipe()", "libc.fopen(b'/dev/fd/%d' % fd, b'r')"),
    "closing the report": "os.close(report)",
    "replacing the report": "os.dup2(os.pipe()[1], report)",
    "another ioctl": "fcntl.ioctl(os.pipe()[0], termios.TCFLSH, 0)",
    "sleep": "time.sleep(0.01)",
    "native sleep": "libc.usleep(1)",
    "select": "select.select([], [], [], 1)",
    "poll": "select.poll().poll(1000)",
    "epoll": "asyncio.run(asyncio.sleep(1))",
    "System V": "libc.shmget(0, 0, 0)",
    "POSIX queue": "libc.mq_open(b'/%d' % os.getpid(), os.O_RDONLY)",
    "io_uring": "libc.syscall(425, 0, None)",
    "unknown": "libc.syscall(9999)",
    "a path that is not one": "libc.open(None, os.O_WRONLY)",
    "SIGSYS sent": "signal.raise_signal(signal.SIGSYS)",
}


@table(OTHER_EFFECTS)
def test_another_effect_stops_it(scout, before, code):
    assert scout(code, before) == STOPPED


def test_with_sigsys_blocked_it_is_killed_without_a_core(scout, tmp_path):
    untouched = contents(tmp_path)
    code = """
resource.setrlimit(resource.RLIMIT_CORE, [resource.getrlimit(resource.RLIMIT_CORE)[1]] * 2)
faulthandler.enable()
libc.sigprocmask(signal.SIG_BLOCK, b'\\xff' * 128, None)
os.mkdir('new')
"""
    assert scout(code) == (-signal.SIGSYS, "")
    assert contents(tmp_path) == untouched


@pytest.mark.parametrize("before", ["", "client = socket.socket()"])
def test_no_connection_arrives(scout, before):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code = f"{'client' if before else 'socket.socket()'}.connect({listener.getsockname()})"
        assert scout(code, before) == STOPPED
        assert not select.select([listener], [], [], 0)[0]
        assert scout(code, before, sandboxed=False) == THROUGH
        assert select.select([listener], [], [], 10)[0]


@pytest.mark.parametrize(
    "code",
    [
        "os.kill(pid, signal.SIGKILL)",
        "psutil.Process(pid).cpu_affinity([min(os.sched_getaffinity(0))])",
        "psutil.Process(pid).nice(19)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
    ],
)
def test_another_process_is_left_alone(scout, code):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        other = psutil.Process(child.pid)
        settings = other.cpu_affinity(), other.nice(), other.rlimit(psutil.RLIMIT_NOFILE)
        assert scout(code, f"pid = {child.pid}") == STOPPED
        assert (other.cpu_affinity(), other.nice(), other.rlimit(psutil.RLIMIT_NOFILE)) == settings
    assert child.returncode == 0


@pytest.mark.parametrize(
    "code",
    [
        "open('input').read(1)",
        "libc.fgetc(ctypes.c_void_p(libc.fopen(b'input', b'r')))",
        "libc.read(libc.open(b'input', os.O_NONBLOCK), ctypes.create_string_buffer(9), 9)",
    ],
)
@pytest.mark.parametrize("kind", ["fifo", "terminal"])
def test_input_is_not_consumed(scout, tmp_path, kind, code):
    with contextlib.ExitStack() as stack:
        if kind == "fifo":
            os.mkfifo(tmp_path / "fifo")
            reader = os.open(name := tmp_path / "fifo", os.O_RDWR)
            writer = os.dup(reader)
        else:
            writer, reader = os.openpty()
            tty.setraw(reader)
            name = os.ttyname(reader)
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        (tmp_path / "input").symlink_to(name)
        os.write(writer, b"data")
        assert scout(code) == STOPPED
        assert select.select([reader], [], [], 10)[0]
        assert os.read(reader, 9) == b"data"


def test_a_fifo_is_not_even_opened(scout, tmp_path):
    os.mkfifo(tmp_path / "fifo")  # with no writer, an open would block until the scout's alarm
    assert scout("libc.fopen(b'fifo', b'r')") == STOPPED


HARMLESS = {
    "read": "assert open('old').read() == 'content'",
    "native read": "assert libc.fgetc(ctypes.c_void_p(libc.fopen(b'old', b'r'))) == ord('c')",
    "a missing file": f"assert (libc.open(b'new', 0), ctypes.get_errno()) == (-1, {errno.ENOENT})",
    "list": "assert [sorted(d + f) for _, d, f, _ in os.fwalk('.')] == [['folder', 'old'], []]",
    "map": "assert numpy.memmap('old', mode='c')[0] == numpy.memmap('old', mode='r')[0] == ord('c')",
    "anonymous memory": "mmap.mmap(-1, 4096)[0] = 1",
    "h5py": (
        "with h5py.File('h', 'w') as f: f['a'] = 1",
        "assert h5py.File('h', locking=False)['a'][()] == 1",
    ),
    "null": "print('x', file=open(os.devnull, 'w'), flush=True); assert open(os.devnull).read() == ''",
    "random": "assert len(open('/dev/urandom', 'rb').read(4) + os.urandom(4)) == 8",
    "own module": ("open('mine.py', 'w').close(); sys.path.insert(0, '')", "import mine"),
    "threads": "from concurrent.futures import ThreadPoolExecutor as Pool\n"
    "assert set(Pool(4).map(lambda name: open(name).read(), ['old'] * 200)) == {'content'}",
    "affinity": "cpu = [min(os.sched_getaffinity(0))]; psutil.Process().cpu_affinity(cpu)\n"
    "assert os.sched_getaffinity(0) == set(cpu)",
    "a thread's affinity": "import concurrent.futures as f\n"
    "f.ThreadPoolExecutor().submit(lambda: os.sched_setaffinity(threading.get_native_id(), "
    "os.sched_getaffinity(0))).result()",
    "own settings": "os.umask(0); os.chdir('folder'); os.nice(1)\n"
    "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))",
    "own signals": "got = []; signal.signal(signal.SIGUSR1, lambda *_: got.append(1))\n"
    "os.kill(os.getpid(), signal.SIGUSR1); signal.raise_signal(signal.SIGUSR1); assert got == [1, 1]",
    "own mask": "mask = signal.pthread_sigmask; mask(signal.SIG_SETMASK, [1]); mask(signal.SIG_BLOCK, [2])\n"
    "signal.raise_signal(1); assert (mask(signal.SIG_BLOCK, []), signal.sigpending()) == ({1, 2}, {1})",
    "a native thread that ends while the GIL is held": "held = ctypes.PyDLL(None); t = ctypes.c_ulong()\n"
    "held.pthread_create(ctypes.byref(t), None, libc.getpid, None); assert held.pthread_join(t, None) == 0",
    "dataclasses": "import dataclasses; assert dataclasses.make_dataclass('A', ['a'])(1).a == 1",
    "clocks": "time.localtime(); time.process_time(); libc.sleep(0)",
    "streams": "assert not sys.stdin.isatty(); import shutil\n"
    "shutil.get_terminal_size(); open(os.dup(1), 'w')",
    "pipe": "reader, writer = os.pipe(); os.write(writer, b'x'); assert os.read(reader, 1) == b'x'",
    "asyncio": "assert asyncio.run(asyncio.sleep(0, 1)) == 1",
    "matmul": "assert (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0] == 300",
    "torch.load": (
        "import torch; torch.save(torch.ones(300, 300), 'saved')",
        "ones = torch.load('saved'); assert (ones @ ones)[0, 0] == 300",
    ),
}


@table(HARMLESS)
def test_what_is_harmless_runs_through(scout, before, code):
    assert scout(code, before) == THROUGH


# torch imports dill if it is there, which has tempfile write a file to see whether it can.
@table({"numpy": "import numpy", "torch": ("import tempfile; tempfile.gettempdir()", "import torch")})
def test_a_native_library_loads(scout, bare, before, code):
    if "torch" in code and Path(sys.prefix, "lib/libomp.so").exists():
        pytest.skip("conda's OpenMP makes a file as it loads")
    assert scout(code, before, parent=bare) == THROUGH


def test_it_writes_where_it_may_until_it_stops(scout):
    code = "import logging; logging.error('a'); print('b'); os.write(report, b'c'); os.fork(); print('d')"
    assert scout(code) == (sandbox.STOPPED, "ERROR:root:a\nb\nc")


def test_it_needs_no_privilege(scout):
    before = "if os.getuid() == 0: os.chmod('.', 0o777); os.setuid(65534)"
    code = "print(open('old').read(), psutil.Process().num_threads()); os.mkdir('new')"
    assert scout(code, before) == (sandbox.STOPPED, "content 1\n")


@pytest.mark.parametrize("before", ["sandbox.seccomp._CPU = None", "[os.dup(0) for _ in range(300)]"])
def test_where_it_cannot_be_set_up_the_caller_is_told(scout, before):
    code = "try: sandbox.enter([1])\nexcept OSError: os.mkdir('new'); print('told')"
    assert scout(code, before, sandboxed=False) == (0, "told\n")


def test_each_name_in_a_rule_is_a_known_call():
    names = [name for rule in sandbox._rules(set(), set()) for name in rule.names.split()]
    named_when_refused = ["mkdir", "mkdirat", "socket"]
    assert sorted([*names, *named_when_refused, "seccomp"]) == sorted(seccomp.CPUS["x86_64"].numbers)


@pytest.mark.parametrize(
    ("cpu", "header"), [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")]
)
def test_the_numbers_are_those_of_the_kernel_headers(cpu, header):
    if not (shutil.which("cpp") and Path("/usr/include", header).exists()):
        pytest.skip("needs cpp and the kernel's headers")
    source = [f"#define __ARCH_WANT_{part}" for part in ("NEW_STAT", "SET_GET_RLIMIT", "SYS_CLONE3")]
    source += [f"#include <{header}>", *(f"{name}=__NR_{name}" for name in seccomp.CPUS["x86_64"].numbers)]
    text = subprocess.check_output(["cpp", "-P"], input="\n".join(source), text=True, timeout=60)
    assert {name: int(number) for name, number in re.findall(r"(\w+)= ?(\d+)", text)} == seccomp.CPUS[
        cpu
    ].numbers
