"""Reaches the local agent that an earlier command kept warm, or starts one that will stay."""

import contextlib
import hashlib
import os
import resource
import select
import signal
import socket
import subprocess

from rankrun import _boot, _registry
from rankrun._transport.base import Listener
from rankrun._transport.local import CLEAN_UP_TIME, has_stdin
from rankrun._version import __version__
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop
from rankrun._wire.messages import Visit
from rankrun._wire.peer import send_descriptors

_ANSWER_TIME = 1.0
_INHERITED_STATUS = (
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "CapEff",
    "NoNewPrivs",
    "Seccomp",
    "Cpus_allowed",
    "Mems_allowed",
)


class Kept:
    def __init__(self, loop: Loop, python: str, seconds: float) -> None:
        self._loop, self._python, self._seconds = loop, python, seconds
        self._tidy = -1

    def start(self, listener: Listener) -> None:
        self._listener = listener
        try:
            family = f"warm-{_inheritance(self._python)}"
            waiting = (entry.id for entry in _registry.entries() if entry.id.startswith(family))
            sock = next(filter(None, map(self._revisit, waiting)), None) or self._found(family)
        except OSError as error:
            listener.lost(0, f"{self._python} did not start ({error.strerror}). Check --python and ulimit.")
        else:
            listener.connected(0, Channel(self._loop, sock.detach()))

    def awaiting(self, node: int) -> str:
        return f"{self._python} is starting"

    def explain(self, node: int) -> None:
        self._listener.lost(node, "rankrun's agent there ended.")

    def close(self) -> None:
        if self._tidy >= 0:
            waiter = select.poll()
            waiter.register(self._tidy, select.POLLIN)
            waiter.poll(CLEAN_UP_TIME * 1000)
            os.close(self._tidy)
            self._tidy = -1

    def _revisit(self, name: str) -> socket.socket | None:
        """None if that agent is gone, is stopped, or has just been taken by another command."""
        with contextlib.suppress(OSError), _registry.connect(name, _ANSWER_TIME) as sock:
            self._visit(sock)
            if sock.recv(1, socket.MSG_PEEK):
                return sock.dup()
        return None

    def _found(self, family: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._visit(ours)
            argv = [
                self._python,
                "-S",
                os.path.abspath(_boot.__file__),
                "resident",
                str(theirs.fileno()),
                family,
            ]
            # With none of this command's streams, or whoever reads them would wait for the agent's end.
            none = subprocess.DEVNULL
            subprocess.run(
                argv, stdin=none, stdout=none, stderr=none, pass_fds=[theirs.fileno()], start_new_session=True
            )
            return ours.dup()

    def _visit(self, sock: socket.socket) -> None:
        if self._tidy >= 0:
            os.close(self._tidy)
        self._tidy, theirs = os.pipe()
        try:
            with open(os.devnull, "rb") as nothing:
                send_descriptors(sock, Visit(self._seconds), [0 if has_stdin() else nothing.fileno(), theirs])
        finally:
            os.close(theirs)


def _inheritance(python: str) -> str:
    """A digest of all that ranks take over from the process that starts them, but for its variables.

    An agent serves only commands with the digest that it was started with.
    """
    with open("/proc/self/status") as status, open("/proc/self/cgroup") as cgroup:
        facts: list[object] = [line for line in status if line.startswith(_INHERITED_STATUS)]
        facts.append(cgroup.read())
    facts += [
        resource.getrlimit(value)
        for name, value in sorted(vars(resource).items())
        if name.startswith("RLIMIT_")
    ]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user", "ipc", "uts")]
    facts += [os.getpriority(os.PRIO_PROCESS, 0), os.stat("/")[1:3], os.environ.get("CUDA_VISIBLE_DEVICES")]
    facts += [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
    facts += [python, __version__, _boot.__file__, os.stat(_boot.__file__).st_mtime_ns]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]
