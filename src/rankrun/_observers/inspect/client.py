"""Asks a running job for `ps`, `top`, `stacks` and `stop`, or does their work for an entry with no socket."""

import os
import signal
import socket
import subprocess
import time
from typing import Any

from rankrun._base import kernel
from rankrun._observers.inspect.requests import Answer, AskStop
from rankrun._records import registry
from rankrun._records.registry import RegistryEntry
from rankrun._wire.codec import Message, WireError
from rankrun._wire.frames import Decoder, frames
from rankrun._wire.presence import Beat

# The entries that have a socket: a rankrun that decides its job, and one that has joined another's.
RANKRUNS = ("job", "node")
ANSWER_TIME = 6.0
_COMMAND_TIME = 30.0


class Silent(Exception):
    """The job's rankrun gave no answer."""


def ask(entry: RegistryEntry, request: Message, timeout: float = ANSWER_TIME) -> Any:
    try:
        with registry.connect(entry.id, timeout) as connection:
            return _exchange(connection, request)
    except (OSError, WireError):
        raise Silent from None


def state_of(entry: RegistryEntry) -> str:
    """Finds the state of an entry that has no socket. It is empty, and the entry removed, at its end."""
    if entry.pid:
        return "running"
    state = registry.checked_state(entry)
    if not state:
        registry.remove(entry.id)
    return state


def stop(entry: RegistryEntry, force: bool) -> str:
    """Returns when it is over, or says why it is not."""
    if not entry.pid:
        return _cancel(entry)
    if entry.kind in RANKRUNS:
        try:
            with registry.connect(entry.id, ANSWER_TIME) as connection:
                _exchange(connection, AskStop(force))
                connection.settimeout(None)
                connection.recv(1)  # it closes when the ranks are gone
            return ""
        except (OSError, WireError):
            if entry not in registry.entries():
                return ""
            if not force:
                return f"its rankrun (pid {entry.pid}) does not answer. With --force that process is killed."
    if not kernel.LINUX and entry.kind in RANKRUNS:
        return f"it does not answer, and pid {entry.pid} cannot be shown to be still its own."
    if registry.is_alive(entry):
        # The agent that stays with leftovers must live to kill them.
        at_once = signal.SIGQUIT if entry.kind == "leftovers" else signal.SIGKILL
        os.kill(entry.pid, at_once if force else signal.SIGTERM)
    deadline = time.monotonic() + _COMMAND_TIME
    while registry.is_alive(entry):
        if time.monotonic() > deadline:
            return f"process {entry.pid} is still there."
        time.sleep(0.02)
    registry.remove(entry.id)
    return ""


def _cancel(entry: RegistryEntry) -> str:
    try:
        done = _run(entry.cancel)
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    if done.returncode:
        return done.stderr.strip() or f"{entry.cancel[0]} exited with code {done.returncode}."
    registry.remove(entry.id)
    return ""


def _run(argv: list[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_COMMAND_TIME
    )


def _exchange(connection: socket.socket, request: Message) -> Any:
    connection.sendall(b"".join(frames(request)))
    decoder = Decoder()
    while isinstance(answer := _receive(connection, decoder), Beat):
        pass
    if not isinstance(answer, Answer):
        raise WireError("another version")
    return answer.data


def _receive(connection: socket.socket, decoder: Decoder) -> Message:
    while not (received := decoder.next()):
        if not (data := connection.recv(1 << 18)):
            raise ConnectionResetError
        decoder.feed(data)
    return received[0]
