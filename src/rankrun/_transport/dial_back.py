"""Connects to agents whose launcher gives no line to them: they get a ticket, and dial back with it."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rankrun._base.errors import StartError, UsageError
from rankrun._environ import network
from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest
from rankrun._transport.launcher_process import LauncherProcess, did_not_start, excerpt, last_lines
from rankrun._transport.listener import DialBackListener
from rankrun._transport.remote_agents import IS_UP, RemoteAgents
from rankrun._wire.secret import TICKET_VARIABLE, why_no_encryption

_POLL = 0.05
_EXPLAIN_TIME = 1.0
_FAREWELL_TIME = 3.0
_LOG_TAIL = 8192


class Launch(NamedTuple):
    """A command that has each of these nodes run `bootstrap.dialling_back`, and lasts as long as they do."""

    nodes: Sequence[int]
    argv: list[str]
    env: Mapping[str, str] | None = None  # None: this process's
    log: str = ""  # a file that gets what the nodes print, if the command does not
    script_log: str = ""  # its name in `argv`, if the command is a queue's job script


class DialBack:
    def __init__(
        self,
        request: AgentRequest,
        launches: Callable[[AgentRequest, dict[str, str]], Iterable[Launch]],
        *,
        cure: str,
        noise: str = "",
        failure: Callable[[str], tuple[str, str] | None] = lambda line: None,
    ) -> None:
        """Takes a builder's parts. Raises UsageError.

        launches  gives the commands. Its second argument is the ticket: variables that every agent must get,
                  and no command line may show. It raises StartError, with a clause, if it cannot.
        cure      is the advice for a command that ends before its agents have come
        noise     is a pattern for the lines of the command's output that explain nothing
        failure   gives a host, and the cause and cure, for a line which says that its agent will never come
        """
        self._request, self._launches = request, launches
        self._cure, self._noise, self._failure = cure, noise, failure
        self._name = os.path.basename(request.launcher[0])
        given = request.options.local_addr
        self._addresses = network.resolve(given) if given else network.outer_addresses()
        if not self._addresses:
            raise UsageError(f"--local-addr {given} has no address. Give one of this machine's.")
        if lack := why_no_encryption():
            raise UsageError(
                f"the connections to the nodes cannot be encrypted, since {sys.executable} {lack}. "
                "Use another build of Python, or --via ssh."
            )
        self._agents = RemoteAgents(request, self.explain)
        self._logs: dict[int, str] = {}
        self._farewells: dict[int, list[str]] = {}  # for each launcher's first node
        self._ended: dict[int, bootstrap.Ended] = {}
        self._unexplained: dict[int, float] = {}  # until when to wait for a reason
        self._watching = False

    def start(self) -> None:
        loop, count = self._request.loop, len(self._request.hosts)
        self._listener = DialBackListener(loop, count, self._addresses, self._agents.arrive)
        try:
            launches = list(self._launches(self._request, {TICKET_VARIABLE: self._listener.ticket.written()}))
        except StartError as error:
            return self._lose(range(count), str(error))
        for nodes, argv, env, log, script_log in launches:
            try:
                said = self._farewells[nodes[0]] = []
                on_line = partial(self._on_line, said)
                process = LauncherProcess(loop, argv, env=env, on_line=on_line, script_log=script_log)
            except OSError as error:
                self._lose(nodes, did_not_start(argv[0], error))
            else:
                self._agents.launchers.update(dict.fromkeys(nodes, process))
                self._logs.update(dict.fromkeys(nodes, log))
        self._watch()

    def awaiting(self, node: int) -> str:
        if node in self._agents.channels:
            return IS_UP
        _, port, addresses = self._listener.ticket
        said = last_lines(self._said(node), 1) if node in self._agents.launchers else ""
        return f"its agent has not connected to port {port} of {', '.join(addresses)}" + (
            said and f"; {self._name} said: {said}"
        )

    def explain(self, node: int) -> None:
        if node not in self._agents.lost:
            self._unexplained[node] = time.monotonic() + _EXPLAIN_TIME
            self._watch()

    def shell(self, node: int) -> list[str]:
        return []

    def close(self) -> None:
        self._listener.close()
        if bootstrap.is_kept(self._request.options) and self._agents.is_healthy:
            self._leave_kept()
        self._agents.close()

    def _leave_kept(self) -> None:
        """Lets a launcher go on if its ushers have all said that the job is over, and one of them stays."""
        from rankrun._transport import keeping

        launchers, deadline = self._agents.launchers, time.monotonic() + _FAREWELL_TIME
        for process in set(launchers.values()):
            nodes = [node for node in launchers if launchers[node] is process]
            said = self._farewells[nodes[0]]
            while len(said) < len(nodes) and process.status is None and time.monotonic() < deadline:
                time.sleep(0.002)
                process.last_words()
            holding = sorted(it.host for it in map(keeping.farewell_in, said) if it and it.is_holding)
            if holding and len(said) == len(nodes):
                keeping.list_holder(process.pid, holding)
                process.let_go()
                for node in nodes:
                    del launchers[node]

    def _lose(self, nodes: Iterable[int], why: str) -> None:
        for node in nodes:
            self._listener.forget(node)
            self._unexplained.pop(node, None)
            self._agents.lose([node], why)

    def _said(self, node: int) -> str:
        """Returns the end of what the node's launcher has printed and logged."""
        try:
            with open(self._logs[node], "rb") as file:
                logged = file.read()[-_LOG_TAIL:].decode(errors="replace")
        except OSError:  # it has none, or none yet
            logged = ""
        lines = f"{logged}\n{self._agents.launchers[node].last_words()}".split("\n")
        noise = "|".join(filter(None, [self._noise, bootstrap.FAREWELL]))
        return "\n".join(line for line in lines if not re.search(noise, line))

    def _on_line(self, farewells: list[str], line: str) -> None:
        if bootstrap.FAREWELL in line:
            farewells.append(line)
        elif ended := bootstrap.ended_in(line):
            self._ended[ended.node] = ended
        elif failure := self._failure(line):
            (host, why), hosts = failure, self._request.hosts
            awaited = sorted(self._listener.awaited)
            self._lose([node for node in awaited if hosts[node].rpartition("@")[2] == host], why)

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._request.loop.later(_POLL, self._poll)

    def _poll(self) -> None:
        """Looks for launchers that have ended. No end of file tells, since their children hold the pipe."""
        self._watching = False
        if self._agents.closed:
            return
        now, launchers = time.monotonic(), self._agents.launchers
        statuses = {process: process.status for process in set(launchers.values())}
        # A launcher that gives up over one node takes the rest along, and they must not be blamed first.
        excused = {launchers.get(node) for node in self._agents.lost}
        for node in sorted({*self._listener.awaited, *self._unexplained}):
            status = statuses[launchers[node]]
            if status is not None:
                self._unexplained.setdefault(node, now + _EXPLAIN_TIME)
            given_up = status is not None and launchers[node] not in excused
            if given_up or node in self._ended or now > self._unexplained.get(node, now):
                self._lose([node], self._reason(node, status))
        if self._listener.awaited or self._unexplained:
            self._watch()

    def _reason(self, node: int, status: int | None) -> str:
        lines, options = self._said(node).split("\n"), self._request.options
        self._ended.update({ended.node: ended for ended in map(bootstrap.ended_in, lines) if ended})
        if node in self._ended:
            return bootstrap.diagnosis(self._ended[node], options)
        said = excerpt("\n".join(line for line in lines if not bootstrap.ended_in(line)))
        if node in self._agents.channels and status:
            guess = ", as it does when a rank calls MPI_Abort" if options.mpi_ranks else ""
            return f"{self._name} ended with status {status} and took rankrun's agents along{guess}.\n{said}"
        if node in self._agents.channels:
            return f"rankrun's agent there ended.\n{said}"
        return f"{self._name} ended with status {status} before the agent had started. {self._cure}\n{said}"


def host_file(request: AgentRequest, hosts: Iterable[str]) -> str:
    """Lists hosts in a file that lasts as long as the transport, and returns its path. Raises StartError."""
    import tempfile

    try:
        fd, path = tempfile.mkstemp(prefix="rankrun-hosts-")
        request.cleanup.callback(os.unlink, path)
        with open(fd, "w", encoding="utf-8") as file:
            file.writelines(f"{host}\n" for host in hosts)
    except OSError as error:
        raise StartError(
            f"the list of hosts cannot be written ({error.strerror}). Set TMPDIR to a folder with room."
        ) from None
    return path
