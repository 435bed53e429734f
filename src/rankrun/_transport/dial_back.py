"""Transports whose launcher gives no line to the agents, which therefore connect back to the driver."""

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from rankrun._base.errors import UsageError
from rankrun._environ import network
from rankrun._model.options import Options
from rankrun._transport import bootstrap
from rankrun._transport.launcher_process import LauncherProcess
from rankrun._transport.listener import DialBackListener
from rankrun._transport.remote import Remote, did_not_start, excerpt, last_lines, launcher_words
from rankrun._wire.loop import Loop
from rankrun._wire.secret import TICKET_VARIABLE, why_no_encryption

_POLL = 0.05
_EXPLAIN_TIME = 1.0


class DialBack(Remote):
    """A subclass names its launcher, and calls `_carry` in `_submit`."""

    launcher: str
    cure: str

    def __init__(self, loop: Loop, hosts: list[str], options: Options, peer: str) -> None:
        super().__init__(loop, hosts, options, peer)
        self._words = launcher_words(options, self.launcher)
        self._name = os.path.basename(self._words[0])
        self._addresses = (
            network.resolve(options.local_addr) if options.local_addr else network.outer_addresses()
        )
        if not self._addresses:
            raise UsageError(f"--local-addr {options.local_addr} has no address. Give one of this machine's.")
        if lack := why_no_encryption():
            raise UsageError(
                f"the connections to the nodes cannot be encrypted, since {sys.executable} {lack}. "
                "Use another build of Python, or --via ssh."
            )
        self._carrier_of: dict[int, LauncherProcess] = {}
        self._ended: dict[int, bootstrap.Ended] = {}
        self._unexplained: dict[int, float] = {}  # until when to wait for a reason
        self._watching = False

    def explain(self, node: int) -> None:
        if node not in self._lost:
            self._unexplained[node] = time.monotonic() + _EXPLAIN_TIME
            self._watch()

    def close(self) -> None:
        self._door.close()
        super().close()

    def _launch(self) -> None:
        self._door = DialBackListener(self._loop, len(self._hosts), self._addresses, self._arrived)
        self._submit()
        self._watch()

    def _submit(self) -> None:
        raise NotImplementedError

    def _script(self, node: str) -> str:
        return bootstrap.script(self._options, node, 'dial "$node"' + " mpi" * self._options.mpi_ranks)

    def _with_ticket(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**env, TICKET_VARIABLE: self._door.ticket.written()}

    def _carry(self, nodes: Sequence[int], argv: list[str], env: Mapping[str, str] | None = None) -> None:
        try:
            carrier = LauncherProcess(self._loop, argv, env=env, on_line=self._on_line)
        except OSError as error:
            return self._lose_all(nodes, did_not_start(argv[0], error))
        self._carriers.append(carrier)
        self._carrier_of.update(dict.fromkeys(nodes, carrier))

    def _lose(self, node: int, why: str) -> None:
        self._door.forget(node)
        self._unexplained.pop(node, None)
        super()._lose(node, why)

    def _lose_all(self, nodes: Iterable[int], why: str) -> None:
        for node in nodes:
            self._lose(node, why)

    def _said(self, node: int) -> str:
        """What the node's launcher has printed."""
        return self._carrier_of[node].last_words()

    def _progress(self, node: int) -> str:
        _, port, addresses = self._door.ticket
        said = last_lines(self._said(node), 1) if node in self._carrier_of else ""
        return f"its agent has not connected to port {port} of {', '.join(addresses)}" + (
            f"; {self._name} said: {said}" if said else ""
        )

    def _on_line(self, line: str) -> None:
        if ended := bootstrap.ended_in(line):
            self._ended[ended.node] = ended

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._loop.later(_POLL, self._look)

    def _look(self) -> None:
        """A launcher's end is polled for, since its children may hold its output open."""
        self._watching = False
        if self._closed:
            return
        now = time.monotonic()
        statuses = {carrier: carrier.status for carrier in self._carriers}
        # A launcher that gives up over one node takes the rest along, and they must not be blamed first.
        excused = {self._carrier_of.get(node) for node in self._lost}
        for node in sorted({*self._door.awaited, *self._unexplained}):
            carrier = self._carrier_of[node]
            if statuses[carrier] is not None:
                self._unexplained.setdefault(node, now + _EXPLAIN_TIME)
            given_up = statuses[carrier] is not None and carrier not in excused
            if given_up or node in self._ended or now > self._unexplained.get(node, now):
                self._lose(node, self._reason(node, statuses[carrier]))
        if self._door.awaited or self._unexplained:
            self._watch()

    def _reason(self, node: int, status: int | None) -> str:
        lines = self._said(node).split("\n")
        self._ended.update({ended.node: ended for ended in map(bootstrap.ended_in, lines) if ended})
        if node in self._ended:
            return bootstrap.diagnosis(self._ended[node], self._options)
        said = excerpt("\n".join(line for line in lines if not bootstrap.ended_in(line)))
        if node in self._channels and status:
            guess = ", as it does when a rank calls MPI_Abort" if self._options.mpi_ranks else ""
            return f"{self._name} ended with status {status} and took rankrun's agents along{guess}.\n{said}"
        if node in self._channels:
            return f"rankrun's agent there ended.\n{said}"
        return f"{self._name} ended with status {status} before the agent had started. {self.cure}\n{said}"
