"""Connects to each agent over the standard streams of the command that started it, as a login has them."""

import socket
from collections import deque
from collections.abc import Callable
from functools import partial

from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest
from rankrun._transport.launcher_process import LauncherProcess, did_not_start, last_lines
from rankrun._transport.opening import Opening
from rankrun._transport.remote_agents import IS_UP, RemoteAgents
from rankrun._wire.channel import Channel

MAX_LOGINS = 32  # under way at once
_EXPLAIN_TIME = 2.0


class Stdio:
    def __init__(
        self,
        request: AgentRequest,
        shell: Callable[[AgentRequest, str], list[str]],
        *,
        name: str,
        failure: Callable[[str, int | None, str], str | None] = lambda host, status, said: None,
        address: str = "",
    ) -> None:
        """Takes a builder's parts.

        shell    gives the words that run one more word as a shell command on a host; none for this machine
        name     is what messages call that command
        failure  gives the cause and the cure of a failed login from its status and last lines, if it can
        address  is that of every agent, where it need not be found out
        """
        self._request, self._shell, self._name, self._failure = request, shell, name, failure
        self._loop, self._hosts = request.loop, request.hosts
        self._agents = RemoteAgents(request, self.explain, address)
        self._script = bootstrap.over_stdio(request.options)
        self._queued = deque(range(len(request.hosts)))
        self._logins: dict[int, Opening] = {}  # those that are under way

    def start(self) -> None:
        """Begins as many of the queued logins as may be under way."""
        while self._queued and len(self._logins) < MAX_LOGINS:
            node = self._queued.popleft()
            argv = self._command(node)
            try:
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    process = LauncherProcess(self._loop, argv, stdin=theirs.fileno(), stdout=theirs.fileno())
                    self._logins[node] = Opening(self._loop, ours.detach(), partial(self._opened, node))
            except OSError as error:
                self._agents.lose([node], did_not_start(argv[0], error))
                continue
            self._agents.launchers[node] = process

    def awaiting(self, node: int) -> str:
        if node in self._agents.channels:
            return IS_UP
        if node not in self._agents.launchers:
            return f"it waits its turn, as {MAX_LOGINS} logins are under way"
        if node in self._logins and self._logins[node].is_copying:
            return "rankrun is being copied there"
        said = last_lines(self._agents.launchers[node].last_words(), 1)
        return f"`{self._name} {self._hosts[node]}` has not started its agent" + (
            said and f", and said: {said}"
        )

    def explain(self, node: int) -> None:
        self._agents.launchers[node].when_ended(
            _EXPLAIN_TIME, lambda status, words: self._agents.lose([node], self._reason(node, status, words))
        )

    def shell(self, node: int) -> list[str]:
        return self._shell(self._request, self._hosts[node])

    def close(self) -> None:
        self._queued.clear()
        while self._logins:
            self._logins.popitem()[1].close()
        self._agents.close()
        if bootstrap.is_kept(self._request.options):
            self._list_kept()

    def _list_kept(self) -> None:
        from rankrun._transport import keeping

        nodes = {
            self._hosts[node]: (shell, keeping.farewell_in(process.last_words()))
            for node, process in self._agents.launchers.items()
            if (shell := self.shell(node))
        }
        keeping.list_logins(nodes, self._request.options.keep_warm or 0)

    def _command(self, node: int) -> list[str]:
        if not (login := self.shell(node)):
            return ["/bin/sh", "-c", self._script]
        return [*login, bootstrap.for_login(self._script)]

    def _opened(self, node: int, channel: Channel | None) -> None:
        del self._logins[node]
        if channel:
            self._agents.arrive(node, channel)
        else:
            self.explain(node)
        self.start()

    def _reason(self, node: int, status: int | None, words: str) -> str:
        if ended := bootstrap.ended_in(words):
            return bootstrap.diagnosis(ended, self._request.options)
        words = words.partition(bootstrap.FAREWELL)[0]
        if node in self._agents.channels:
            why = "rankrun's agent there ended." if status == 0 else f"its {self._name} connection broke."
            return f"{why}\n{last_lines(words, 1) if status else ''}"
        host, said = self._hosts[node], last_lines(words, 4)
        return self._failure(host, status, said) or (
            "the login ended before rankrun's agent started. "
            f"Check that `{self._name} {host} true` works without a prompt.\n{said}"
        )
