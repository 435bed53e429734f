"""What the transports to other machines have in common."""

import shlex
import signal

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.addresses import AddressDiscovery
from rankrun._transport.base import Listener
from rankrun._transport.launcher_process import LauncherProcess, end_all
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Loop

_CLEAN_UP_TIME = 3.0
_TROUBLED_CLEAN_UP_TIME = 0.5


class Remote:
    """A subclass starts the agents, and calls `_arrived` or `_lose` for each."""

    def __init__(self, loop: Loop, hosts: list[str], options: Options, peer: str) -> None:
        self._loop, self._hosts, self._options, self._peer = loop, hosts, options, peer
        self._carriers: list[LauncherProcess] = []
        self._channels: dict[int, Channel] = {}
        self._lost: set[int] = set()
        self._closed = False

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self._surveyor = AddressDiscovery(self._loop, self._hosts, self._peer, listener, self.explain)
        self._launch()

    def awaiting(self, node: int) -> str:
        if node in self._channels:
            return "its agent is up, and looking for the other nodes"
        return self._progress(node)

    def explain(self, node: int) -> None:
        raise NotImplementedError

    def shell(self, node: int) -> list[str]:
        return []

    def close(self) -> None:
        # A carrier ends when all its agents have, and one that is cut off or still queued never does.
        recently = self._loop.now() - self._options.node_timeout / 2
        heard = sum(channel.heard > recently for channel in self._channels.values())
        healthy = heard == len(self._hosts) and not self._lost
        self._closed = True
        self._surveyor.close()
        end_all(self._carriers, _CLEAN_UP_TIME if healthy else _TROUBLED_CLEAN_UP_TIME, signal.SIGTERM)

    def _launch(self) -> None:
        raise NotImplementedError

    def _progress(self, node: int) -> str:
        raise NotImplementedError

    def _arrived(self, node: int, channel: Channel) -> None:
        self._channels[node] = channel
        self._surveyor.add(node, channel)

    def _lose(self, node: int, why: str) -> None:
        if node not in self._lost and not self._closed:
            self._lost.add(node)
            self._listener.lost(node, why.strip())
            self._surveyor.drop(node)


def launcher_words(options: Options, default: str) -> list[str]:
    """The command that reaches the nodes, which --cmd replaces."""
    try:
        words = shlex.split(default if options.cmd is None else options.cmd)
    except ValueError as error:
        raise UsageError(
            f"--cmd is split like a shell's words, which failed ({error}). Check its quotes."
        ) from None
    if not words:
        raise UsageError(
            f'--cmd must name the command that starts a job, as in --cmd "{default or "slurm.pl"}".'
        )
    return words


def did_not_start(program: str, error: OSError) -> str:
    missing = isinstance(error, FileNotFoundError | PermissionError)
    cure = "Install it, or give its path with --cmd." if missing else "Raise the limits (ulimit -a)."
    return f"{program} did not start on this machine ({error.strerror}). {cure}"


def last_lines(text: str, count: int) -> str:
    return "\n".join(_lines(text)[-count:])


def excerpt(text: str) -> str:
    """A launcher's first words mostly hold the cause, and its last ones the outcome."""
    lines = _lines(text)
    return "\n".join(lines if len(lines) <= 9 else [*lines[:5], "...", *lines[-3:]])


def _lines(text: str) -> list[str]:
    """Without the blank lines and rules that launchers put around their messages."""
    return [line.rstrip() for line in text.splitlines() if line.strip("-= \t")]
