"""Holds the agents of a session, which outlive a job so that their imports stay warm."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from rankrun._base.errors import OTHER_BUILD, UsageError
from rankrun._driver.link import Link
from rankrun._model.options import Options
from rankrun._transport.choose import transport_for
from rankrun._transport.table import TRANSPORTS
from rankrun._wire.channel import Channel
from rankrun._wire.loop import Callback, Loop

_SPARE_DESCRIPTORS = 128  # half of them for logs
_HEADROOM = 384  # where the limit allows: for strangers at the dial-back port, and the program's files


class AgentPool:
    def __init__(self, loop: Loop) -> None:
        self.warn: Callable[[str], object] = lambda text: None
        self.hash_seed: int | None = None  # the first job's, with which the templates were made
        self.token = os.urandom(8).hex()  # by which nodes that share a home take one copy of the project
        self.told: set[str] = set()  # the notes on shipping, which each job would repeat
        self._loop = loop
        self._links: dict[tuple[str, int], Link] = {}
        self._groups: list[_LaunchGroup] = []
        self._made_for: object = None

    @property
    def links(self) -> list[Link]:
        return list(self._links.values())

    def reach(self, via: str, hosts: Sequence[str], options: Options) -> list[Link]:
        """Returns a link for each entry, and starts agents for those that have none or have lost theirs."""
        setting = (
            via,
            options.python,
            options.cmd,
            options.envfile,
            options.image,
            options.pod_template,
            isinstance(options.nproc_per_node, str) and options.nproc_per_node,  # agents count as they start
            options.mpi_ranks,
            options.node_timeout,
            options.keep_warm,
        )
        if setting != self._made_for:
            self.close()
            self._made_for = setting
        mentions: Counter[str] = Counter()  # a host has several agents under --mpi-ranks
        keys = []
        for host in hosts:
            keys.append((host, mentions[host]))
            mentions[host] += 1
        for link in self._links.values():
            if link.hello and link.channel:
                link.channel.drain()  # it may have ended a moment ago
            if link.hello and not link.up:
                link.close()
        if missing := [key for key in keys if key not in self._links or self._links[key].lost]:
            self._start(via, missing, options)
        return [self._links[key] for key in keys]

    def shell_on(self, link: Link) -> list[str]:
        """Returns the words that run one more word as a command on that node, if its transport has any."""
        group = next(group for group in self._groups if link in group.links)
        return group.transport.shell(group.links.index(link))

    def way_back(self, link: Link) -> str:
        """Names the node so that a later command's transport reaches the same files."""
        group = next(group for group in self._groups if link in group.links)
        own_name = getattr(group.transport, "way_back", None)
        return str(own_name(group.links.index(link))) if own_name else link.host

    def flush(self, done: Callback) -> None:
        """Calls back when what was sent has left this process, which may then be stopped."""
        for group in self._groups:
            if flush := getattr(group.transport, "flush", None):  # only one that relays on a thread has it
                done = partial(flush, done)
        done()

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._links.clear()
        while self._groups:
            self._groups.pop().transport.close()

    def disown(self) -> None:
        """Lets go of the channels in a fork of the driver, where they would hide its end from the agents."""
        nothing = os.open(os.devnull, os.O_RDWR)
        for link in self._links.values():
            for fd in link.channel.descriptors if link.channel else ():
                os.dup2(nothing, fd, inheritable=False)
        os.close(nothing)

    def _start(self, via: str, keys: list[tuple[str, int]], options: Options) -> None:
        for group in [group for group in self._groups if all(link.lost for link in group.links)]:
            self._groups.remove(group)
            group.transport.close()
        if not TRANSPORTS[via].is_local:
            _make_room(len(self._links.keys() | keys))
        peer = next((link.hello.address for link in self._links.values() if link.hello and link.up), "")
        group = _LaunchGroup(self, self._loop, via, [host for host, _ in keys], options, peer)
        self._groups.append(group)
        self._links.update(zip(keys, group.links, strict=True))
        group.transport.start()


class _LaunchGroup:
    """Listens to one transport, for the links of the agents that it starts together."""

    def __init__(
        self, agents: AgentPool, loop: Loop, via: str, hosts: list[str], options: Options, peer: str
    ) -> None:
        self._agents = agents
        # On one machine an end is never missed, and a silence may be a debugger or heavy swapping.
        lease = 0 if TRANSPORTS[via].is_local else options.node_timeout
        self.links = [Link(loop, host, lease) for host in hosts]
        self.transport = transport_for(via, loop, self, hosts, options, peer)
        environ = dict(os.environ)
        for index, link in enumerate(self.links):
            link.started_with = environ
            link.awaiting = partial(self.transport.awaiting, index)

    def connected(self, node: int, channel: Channel) -> None:
        def closed(why: str) -> None:
            if why:
                self.lost(node, f"its agent sent {why}. {OTHER_BUILD}")
            else:
                self.transport.explain(node)

        self.links[node].attach(channel, closed)

    def lost(self, node: int, why: str) -> None:
        self.links[node].lose(why)

    def warn(self, text: str) -> None:
        self._agents.warn(text)


def _make_room(nodes: int) -> None:
    """Raises the limit on descriptors: a node takes up to two, and most logins begin with 1,024."""
    import resource

    needed = 2 * nodes + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = sys.maxsize if hard == resource.RLIM_INFINITY else hard
    if needed > most:
        raise UsageError(
            f"{nodes} nodes need {needed} file descriptors here, and the hard limit is {hard}. "
            "Raise the open file limit (ulimit -Hn)."
        )
    if soft != resource.RLIM_INFINITY and needed + _HEADROOM > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed + _HEADROOM, most), hard))
