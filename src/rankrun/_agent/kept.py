"""Finds the agent that an earlier command kept warm on this machine, or starts one that will stay."""

import contextlib
import hashlib
import os
import re
import select
import signal
import socket
from collections.abc import Callable

from rankrun._base import install, proc
from rankrun._base.version import __version__
from rankrun._records import registry
from rankrun._wire.frames import frames
from rankrun._wire.visits import Attach

PREFIX = "warm-"  # of a kept agent's name
RETIRE = signal.SIGALRM  # has it end as soon as it serves no job

_ANSWER_TIME = 1.0
_INHERITED_STATUS = ("Umask", "Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Seccomp", "Cpus_", "Mems_")
# Each login and each Slurm step has a control group of its own, below the one that sets the limits.
_OF_ONE_LOGIN = re.compile(rb"/(session-|step_).*")


class KeptAgent:
    """A kept agent as one command sees it."""

    def __init__(self, attach: Attach, *, with_stdin: bool) -> None:
        self._attach, self._with_stdin = attach, with_stdin
        self._tidy = -1  # at its end of file, nothing of the job is left

    def connect(self, facts: list[object], start: Callable[[int, str], object]) -> socket.socket:
        """Returns a line to an agent that was started with the same facts. Raises OSError.

        If none is free, `start` must start the daemon, with a descriptor and a name as its arguments.
        """
        kind = PREFIX + _digest([*_inheritance(is_login=bool(self._attach.login)), *facts])
        family, waiting = kind + _sources(), []
        for entry in registry.entries():
            if entry.id.startswith(family):
                waiting.append(entry.id)
            elif entry.id.startswith(kind) and entry.pid:  # it has an older rankrun, and can serve nobody
                with contextlib.suppress(OSError):
                    os.kill(entry.pid, signal.SIGTERM)
        if found := next(filter(None, map(self._try, waiting)), None):
            return found
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                start(theirs.fileno(), family)
            self._introduce(ours)
            return ours.dup()

    def wait(self, seconds: float | None) -> None:
        """Returns when the job is gone and the agent is free, or else after so many seconds."""
        if self._tidy >= 0:
            waiter = select.poll()
            waiter.register(self._tidy, select.POLLIN)
            waiter.poll(seconds and seconds * 1000)
            os.close(self._tidy)
            self._tidy = -1

    def _try(self, name: str) -> socket.socket | None:
        """Returns None if that agent is gone, is stopped, or has just been taken by another command."""
        with contextlib.suppress(OSError), registry.connect(name, _ANSWER_TIME) as sock:
            self._introduce(sock)
            if sock.recv(1, socket.MSG_PEEK):
                return sock.dup()
        return None

    def _introduce(self, sock: socket.socket) -> None:
        if self._tidy >= 0:
            os.close(self._tidy)
        self._tidy, theirs = os.pipe()
        [frame] = frames(self._attach)
        # The driver's Channel, or the usher, meets the end of an agent that has died already.
        with (
            open(theirs, "wb"),
            open(os.devnull, "rb") as nothing,
            contextlib.suppress(BrokenPipeError, ConnectionResetError),
        ):
            sent = socket.send_fds(sock, [frame], [0 if self._with_stdin else nothing.fileno(), theirs])
            if sent < len(frame):
                sock.sendall(frame[sent:])


def _inheritance(*, is_login: bool) -> list[object]:
    """Lists all that ranks take over from the process that starts them, but for its variables."""
    status = os.fsdecode(proc.read("self/status")).splitlines()
    facts: list[object] = [line for line in status if line.startswith(_INHERITED_STATUS)]
    groups = proc.read("self/cgroup")
    facts += [_OF_ONE_LOGIN.sub(b"", groups) if is_login else groups, proc.read("self/limits")]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user", "ipc", "uts")]
    facts += [os.getpriority(os.PRIO_PROCESS, 0), os.stat("/")[1:3], os.environ.get("CUDA_VISIBLE_DEVICES")]
    facts += [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
    return [*facts, os.uname().nodename]  # machines may share the state folder


def _sources() -> str:
    """Digests the state of rankrun's own files, which an agent and its templates load only once.

    It is taken before an agent starts, so a file that changes while that boots makes it stale too.
    """
    facts: list[object] = [__version__, install.PACKAGE]
    folders = [install.PACKAGE]
    with contextlib.suppress(OSError):  # an install is under way, and the next digest will differ
        while folders:
            for entry in os.scandir(folders.pop()):
                if entry.name.endswith(".py"):
                    status = entry.stat()  # installers may set the mtime, and none can set the ctime
                    facts.append((entry.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
                elif entry.name != "__pycache__" and entry.is_dir():
                    folders.append(entry.path)
    return _digest(facts)


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]
