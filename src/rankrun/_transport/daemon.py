"""Reaches the local agent that an earlier command kept warm, or starts one that will stay: --keep-warm."""

import socket
import subprocess

from rankrun._agent.kept import KeptAgent
from rankrun._base import install
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.local import CLEAN_UP_TIME, Local, has_stdin
from rankrun._wire.visits import Attach


def transport(request: AgentRequest) -> Transport:
    return DaemonTransport(request)


class DaemonTransport(Local):
    def __init__(self, request: AgentRequest) -> None:
        super().__init__(request)
        self._agent = KeptAgent(Attach(self._options.keep_warm or 0), with_stdin=has_stdin())

    def explain(self, node: int) -> None:
        self._listener.lost(node, "rankrun's agent there ended.")

    def close(self) -> None:
        self._agent.wait(CLEAN_UP_TIME)

    def _connect(self) -> socket.socket:
        return self._agent.connect([self._python, install.PACKAGE], self._start_daemon)

    def _start_daemon(self, fd: int, family: str) -> None:
        # With none of this command's streams, or whoever reads them would wait for the agent's end.
        argv, none = [*self._command("daemon", fd), family], subprocess.DEVNULL
        subprocess.run(argv, stdin=none, stdout=none, stderr=none, pass_fds=[fd], start_new_session=True)
