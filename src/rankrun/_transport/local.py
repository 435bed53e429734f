"""Starts the agent on this machine, as a child with a socket. It needs no shell, survey or encryption."""

import os
import socket
import subprocess
import sys

from rankrun._base import install
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.launcher_process import LauncherProcess, end_all
from rankrun._wire.channel import Channel

CLEAN_UP_TIME = 12.0  # longer than an agent goes on killing


def transport(request: AgentRequest) -> Transport:
    return Local(request)


class Local:
    def __init__(self, request: AgentRequest) -> None:
        self._loop, self._listener, self._options = request.loop, request.listener, request.options
        self._python = request.options.python or sys.executable
        self._process: LauncherProcess | None = None

    def start(self) -> None:
        try:
            sock = self._connect()
        except OSError as error:
            why = f"{self._python} did not start ({error.strerror}). Check --python and ulimit."
            self._listener.lost(0, why)
        else:
            self._listener.connected(0, Channel(self._loop, sock.detach()))

    def awaiting(self, node: int) -> str:
        return f"{self._python} is starting"

    def explain(self, node: int) -> None:
        def ended(status: int | None, words: str) -> None:
            killed = status is not None and (status < 0 or status > 128)
            how = "was killed" if killed else "stopped answering" if status is None else "ended"
            self._listener.lost(node, f"rankrun's agent there {how}.\n{words}".strip())

        assert self._process
        self._process.when_ended(2, ended)

    def shell(self, node: int) -> list[str]:
        return []

    def close(self) -> None:
        if self._process:
            end_all([self._process], CLEAN_UP_TIME)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv, stdin = self._command("agent", theirs.fileno()), None if has_stdin() else subprocess.DEVNULL
            self._process = LauncherProcess(self._loop, argv, stdin=stdin, pass_fds=[theirs.fileno()])
            return socket.socket(fileno=ours.detach())

    def _command(self, role: str, fd: int) -> list[str]:
        # An agent needs only the standard library, and -S spares it the environment's start-up hooks.
        return [self._python, "-S", install.BOOT_FILE, role, str(fd)]


def has_stdin() -> bool:
    """Says whether rank 0 can inherit this process's input, so that what it does not read stays unread."""
    try:
        return os.get_inheritable(0)
    except OSError:
        return False
