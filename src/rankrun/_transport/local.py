"""Starts the agent on this machine."""

import os
import socket
import subprocess
import sys

from rankrun._base import install
from rankrun._model.options import Options
from rankrun._transport.base import Listener
from rankrun._transport.launcher_process import LauncherProcess, end_all
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop

CLEAN_UP_TIME = 12.0  # longer than an agent goes on killing


class Local:
    def __init__(self, loop: Loop, options: Options) -> None:
        self._loop, self._options, self._python = loop, options, options.python or sys.executable
        self._carrier: LauncherProcess | None = None

    def start(self, listener: Listener) -> None:
        self._listener = listener
        try:
            sock = self._connect()
        except OSError as error:
            listener.lost(0, f"{self._python} did not start ({error.strerror}). Check --python and ulimit.")
        else:
            listener.connected(0, Channel(self._loop, sock.detach()))

    def awaiting(self, node: int) -> str:
        return f"{self._python} is starting"

    def explain(self, node: int) -> None:
        def ended(status: int | None, words: str) -> None:
            killed = status is not None and (status < 0 or status > 128)
            how = "was killed" if killed else "stopped answering" if status is None else "ended"
            self._listener.lost(node, f"rankrun's agent there {how}.\n{words}".strip())

        assert self._carrier
        self._carrier.when_ended(2, ended)

    def shell(self, node: int) -> list[str]:
        return []

    def close(self) -> None:
        if self._carrier:
            end_all([self._carrier], CLEAN_UP_TIME)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv, stdin = self._command("agent", theirs), None if has_stdin() else subprocess.DEVNULL
            self._carrier = LauncherProcess(self._loop, argv, stdin=stdin, pass_fds=[theirs.fileno()])
            return socket.socket(fileno=ours.detach())

    def _command(self, role: str, sock: socket.socket) -> list[str]:
        """An agent needs only the standard library, and -S spares it the environment's start-up hooks."""
        return [self._python, "-S", install.BOOT_FILE, role, str(sock.fileno())]


def has_stdin() -> bool:
    """Rank 0 gets the caller's own, so that input it does not read stays unread."""
    try:
        return os.get_inheritable(0)
    except OSError:
        return False
