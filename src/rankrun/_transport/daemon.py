"""Reaches the local agent that an earlier command kept warm, or starts one that will stay: --keep-warm."""

import contextlib
import hashlib
import os
import select
import signal
import socket
import subprocess

from rankrun._base import install, proc
from rankrun._base.version import __version__
from rankrun._records import registry
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.local import CLEAN_UP_TIME, Local, has_stdin
from rankrun._wire.messages import Attach
from rankrun._wire.peer import send_descriptors

_ANSWER_TIME = 1.0
_INHERITED_STATUS = ("Umask", "Uid", "Gid", "Groups", "CapEff", "NoNewPrivs", "Seccomp", "Cpus_", "Mems_")


def transport(request: AgentRequest) -> Transport:
    return DaemonTransport(request)


class DaemonTransport(Local):
    _tidy = -1  # at its end of file, nothing of the job is left

    def explain(self, node: int) -> None:
        self._listener.lost(node, "rankrun's agent there ended.")

    def close(self) -> None:
        if self._tidy >= 0:
            waiter = select.poll()
            waiter.register(self._tidy, select.POLLIN)
            waiter.poll(CLEAN_UP_TIME * 1000)
            os.close(self._tidy)
            self._tidy = -1

    def _connect(self) -> socket.socket:
        kind = f"warm-{_inheritance(self._python)}"
        family, waiting = kind + _sources(), []
        for entry in registry.entries():
            if entry.id.startswith(family):
                waiting.append(entry.id)
            elif entry.id.startswith(kind) and entry.pid:  # it has an older rankrun, and can serve nobody
                with contextlib.suppress(OSError):
                    os.kill(entry.pid, signal.SIGTERM)
        return next(filter(None, map(self._attach_to, waiting)), None) or self._start_daemon(family)

    def _attach_to(self, name: str) -> socket.socket | None:
        """Returns None if that agent is gone, is stopped, or has just been taken by another command."""
        with contextlib.suppress(OSError), registry.connect(name, _ANSWER_TIME) as sock:
            self._attach(sock)
            if sock.recv(1, socket.MSG_PEEK):
                return sock.dup()
        return None

    def _start_daemon(self, family: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._attach(ours)
            argv = [*self._command("daemon", theirs), family]
            # With none of this command's streams, or whoever reads them would wait for the agent's end.
            none = subprocess.DEVNULL
            subprocess.run(
                argv, stdin=none, stdout=none, stderr=none, pass_fds=[theirs.fileno()], start_new_session=True
            )
            return ours.dup()

    def _attach(self, sock: socket.socket) -> None:
        if self._tidy >= 0:
            os.close(self._tidy)
        self._tidy, theirs = os.pipe()
        try:
            with open(os.devnull, "rb") as nothing:
                attach = Attach(self._options.keep_warm or 0)
                send_descriptors(sock, attach, [0 if has_stdin() else nothing.fileno(), theirs])
        finally:
            os.close(theirs)


def _inheritance(python: str) -> str:
    """Digests all that ranks take over from the process that starts them, but for its variables.

    An agent serves only commands with the digest that it was started with.
    """
    status = os.fsdecode(proc.read("self/status")).splitlines()
    facts: list[object] = [line for line in status if line.startswith(_INHERITED_STATUS)]
    facts += [proc.read("self/cgroup"), proc.read("self/limits")]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user", "ipc", "uts")]
    facts += [os.getpriority(os.PRIO_PROCESS, 0), os.stat("/")[1:3], os.environ.get("CUDA_VISIBLE_DEVICES")]
    facts += [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
    return _digest([*facts, python, install.PACKAGE])


def _sources() -> str:
    """Digests the state of rankrun's own files, which an agent and its templates load only once.

    It is taken before an agent starts, so a file that changes while that boots makes it stale too.
    """
    facts: list[object] = [__version__]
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
