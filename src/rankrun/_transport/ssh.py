"""Starts each agent through the system's ssh, and talks to it over that login's standard streams."""

import math
import os
import shlex
import socket
from collections import deque
from functools import partial

from rankrun._model.options import Options
from rankrun._transport import bootstrap
from rankrun._transport.launcher_process import LauncherProcess
from rankrun._transport.remote import Remote, did_not_start, last_lines, launcher_words
from rankrun._wire.channel import Channel
from rankrun._wire.frames import MARKER
from rankrun._wire.loop import Loop

MAX_LOGINS = 32  # under way at once

# What ssh says, what that means, and the cure. The first that fits is taken.
_FAILURES = (
    ("Could not resolve hostname", "ssh does not know that name", "Check its spelling, or ~/.ssh/config."),
    (
        "Host key verification failed",
        "its host key is unknown or has changed",
        "Run `ssh {host}` once and check the key.",
    ),
    (
        "Permission denied (|Too many authentication failures",
        "it refused the login",
        "rankrun cannot ask for a password: add your key with `ssh-copy-id {host}`, or load it with ssh-add.",
    ),
    (
        "Connection refused",
        "it refused the connection",
        "Start sshd there, or give its port in ~/.ssh/config.",
    ),
    (
        "timed out|No route to host|Network is unreachable",
        "it is unreachable",
        "Check that it is up, and that `ssh {host}` works.",
    ),
    (
        "kex_exchange_identification",
        "it dropped the login",
        "If many logins pass one jump host, share a connection to it with ControlMaster.",
    ),
)


class Ssh(Remote):
    def __init__(self, loop: Loop, hosts: list[str], options: Options, peer: str) -> None:
        super().__init__(loop, hosts, options, peer)
        self._ssh = launcher_words(options, "ssh")
        # The driver's streams move to 3 and 4 first, so that nothing else can read or write them.
        self._script = "exec 3<&0 4>&1 </dev/null; " + bootstrap.script(options, "0", "login 3 4")
        self._queued = deque(range(len(hosts)))
        self._logins: dict[int, int] = {}  # the descriptor of each that is under way
        self._carrier_of: dict[int, LauncherProcess] = {}

    def explain(self, node: int) -> None:
        self._carrier_of[node].when_ended(2, partial(self._ended, node))

    def shell(self, node: int) -> list[str]:
        host = self._hosts[node]
        if host == "localhost" and not self._options.via:
            return []
        # The first value of an option counts, so those given with --cmd win.
        patience = math.ceil(min(self._options.node_timeout, 3600))
        return [*self._ssh, "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={patience}", host]

    def close(self) -> None:
        self._queued.clear()
        while self._logins:
            self._loop.close_fd(self._logins.popitem()[1])
        super().close()

    def _launch(self) -> None:
        while self._queued and len(self._logins) < MAX_LOGINS:
            node = self._queued.popleft()
            argv = self._command(node)
            try:
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    carrier = LauncherProcess(self._loop, argv, stdin=theirs.fileno(), stdout=theirs.fileno())
                    self._logins[node] = ours.detach()
            except OSError as error:
                self._lose(node, did_not_start(argv[0], error))
                continue
            self._carriers.append(carrier)
            self._carrier_of[node] = carrier
            self._loop.on_readable(self._logins[node], partial(self._skip_noise, node, bytearray()))

    def _command(self, node: int) -> list[str]:
        if not (login := self.shell(node)):
            return ["/bin/sh", "-c", self._script]
        quoted = shlex.quote(self._script).replace("!", r"'\!'")  # csh expands it even inside quotes
        return [*login, f"exec sh -c {quoted}"]

    def _skip_noise(self, node: int, tail: bytearray) -> None:
        """The agent says nothing after its marker until it is spoken to."""
        try:
            data = os.read(self._logins[node], 64 << 10)
        except OSError:
            data = b""
        tail += data
        if data and MARKER not in tail:
            del tail[: -len(MARKER)]
            return
        fd = self._logins.pop(node)
        if data:
            self._arrived(node, Channel(self._loop, fd))
        else:
            self._loop.close_fd(fd)
            self.explain(node)
        self._launch()

    def _progress(self, node: int) -> str:
        if node not in self._carrier_of:
            return f"it waits its turn, as {MAX_LOGINS} logins are under way"
        said = last_lines(self._carrier_of[node].last_words(), 1)
        return f"`ssh {self._hosts[node]}` has not started its agent" + (
            f", and said: {said}" if said else ""
        )

    def _ended(self, node: int, status: int | None, words: str) -> None:
        if ended := bootstrap.ended_in(words):
            return self._lose(node, bootstrap.diagnosis(ended, self._options))
        host, said = self._hosts[node], last_lines(words, 4)
        if node in self._channels:
            why = "rankrun's agent there ended." if status == 0 else "its ssh connection broke."
            return self._lose(node, f"{why}\n{last_lines(words, 1) if status else ''}")
        cure = f"Check that `ssh {host} true` works without a prompt."
        known = login_failure(host, said) if status == 255 else None
        self._lose(node, known or f"the login ended before rankrun's agent started. {cure}\n{said}")


def login_failure(host: str, said: str) -> str | None:
    """The cause and the cure, if ssh said that it could not log in."""
    for signs, cause, cure in _FAILURES:
        if any(sign in said for sign in signs.split("|")):
            return f"{cause}. {cure.format(host=host)}\n{said}"
    return None
