"""Starts the agent on this machine."""

import os
import socket
import subprocess

from rankrun import _boot
from rankrun._transport.base import Listener
from rankrun._transport.carrier import Carrier, end_all
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop

CLEAN_UP_TIME = 12.0  # longer than an agent goes on killing


class Local:
    def __init__(self, loop: Loop, python: str) -> None:
        self._loop, self._python = loop, python
        self._carrier: Carrier | None = None

    def start(self, listener: Listener) -> None:
        self._listener = listener
        ours, theirs = socket.socketpair()
        # The agent needs only the standard library, and -S spares it the environment's start-up hooks.
        argv = [self._python, "-S", os.path.abspath(_boot.__file__), "agent", str(theirs.fileno())]
        stdin = None if has_stdin() else subprocess.DEVNULL
        with ours, theirs:
            try:
                self._carrier = Carrier(self._loop, argv, stdin=stdin, pass_fds=[theirs.fileno()])
            except OSError as error:
                listener.lost(
                    0, f"{self._python} did not start ({error.strerror}). Check --python and ulimit."
                )
            else:
                listener.connected(0, Channel(self._loop, ours.detach()))

    def awaiting(self, node: int) -> str:
        return f"{self._python} is starting"

    def explain(self, node: int) -> None:
        def ended(status: int | None, words: str) -> None:
            killed = status is not None and (status < 0 or status > 128)
            how = "was killed" if killed else "stopped answering" if status is None else "ended"
            self._listener.lost(node, f"rankrun's agent there {how}.\n{words}".strip())

        assert self._carrier
        self._carrier.when_ended(2, ended)

    def close(self) -> None:
        if self._carrier:
            end_all([self._carrier], CLEAN_UP_TIME)


def has_stdin() -> bool:
    """Rank 0 gets the caller's own, so that input it does not read stays unread."""
    try:
        return os.get_inheritable(0)
    except OSError:
        return False
