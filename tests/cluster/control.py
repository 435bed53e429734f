"""Starting the cluster, running commands on it, and breaking it on purpose."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cluster import config
from cluster.needs import missing

Argv = Sequence[str | os.PathLike[str]]

_DEADLINE = 60


class ClusterError(RuntimeError):
    """The cluster itself failed, as opposed to something that ran on it."""


class Cluster:
    """A machine called `login`, with Slurm's controller, and `node1` to `nodeN`.

    They share the file system, but for /run, /dev/shm, root's home and a few files in /etc. Their network
    has no route out. Each node offers Slurm `cpus` processors and `gpus` make-believe GPUs. The cluster
    ends with the process that started it, however that ends, unless it is `detached`.
    """

    def __init__(self, nodes: int = 3, *, cpus: int = 4, gpus: int = 2, detached: bool = False) -> None:
        if not 1 <= nodes <= config.MAX_NODES:
            raise ValueError(f"a cluster has from 1 to {config.MAX_NODES} nodes, not {nodes}")
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self.hosts = ["login", *self.nodes]
        self.holders: dict[str, int] = {}
        """The outer pid of process 1 on each running host, and on "switch"."""
        self._cpus, self._gpus, self._detached = cpus, gpus, detached
        self._daemons: dict[str, set[int]] = {}

    def __enter__(self) -> "Cluster":
        self.up()
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def up(self) -> None:
        if reason := missing():
            raise ClusterError(reason)
        try:
            self._hold("switch", "switch", config.STATE, "0" if self._detached else str(os.getpid()))
            config.write(self.path("switch", config.STATE), self.hosts, self._cpus, self._gpus)
            self._ip("switch", "link add wire type bridge", "link set wire up")
            self._boot("login")  # A slurmd that finds no controller waits a second before it asks again.
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._boot, self.nodes))
            self._await_nodes()
            self._daemons = {host: set(self._everything(host)) for host in self.hosts}
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        """End every process of the cluster. Its network and files go with them."""
        if self.holders:
            _end(self.holders["switch"], list(self.holders.values()))
            self.holders.clear()

    def address(self, host: str) -> str:
        return config.address(self.hosts.index(host))

    def path(self, host: str, path: str) -> Path:
        """How to reach, from outside, a file that only `host` has."""
        return Path(f"/proc/{self._holder(host)}/root{path}")

    def command(self, host: str, argv: Argv, env: Mapping[str, str] | None = None) -> list[str]:
        """Words for `subprocess` that run `argv` on `host`, with `env` added to a login's few variables.

        The process stands in for the command: signals to it, SIGKILL too, reach the command, and its
        status is the command's. The working directory and the standard streams are kept.
        """
        variables = [f"{name}={value}" for name, value in {**config.environment(), **(env or {})}.items()]
        return [*_script("enter.py"), str(self._holder(host)), *variables, "--", *map(os.fspath, argv)]

    def run(
        self, host: str, argv: Argv, env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """`subprocess.run` on `host`. By default it captures text, gives no input and has a time limit."""
        defaults: dict[str, Any] = {"capture_output": True, "text": True, "timeout": _DEADLINE}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return subprocess.run(self.command(host, argv, env), **defaults | options)

    def processes(self, host: str) -> list[int]:
        """The outer pids of what lives on `host` besides its daemons. ssh sessions and slurmstepd count."""
        return [pid for pid in self._everything(host) if pid not in self._daemons[host]]

    def cut(self, host: str) -> None:
        """Drop every packet to and from `host`. Its link stays up, so neither side is told."""
        self._ip("switch", f"link set {host} nomaster")

    def heal(self, host: str) -> None:
        self._ip("switch", f"link set {host} master wire")

    def freeze(self, host: str) -> None:
        """Stop every process on `host`, daemons too. Its kernel still answers."""
        stopped: set[int] = set()
        while running := set(self._everything(host)) - stopped:  # One may fork while the rest are stopped.
            _signal(running, signal.SIGSTOP)
            stopped |= running

    def thaw(self, host: str) -> None:
        _signal(set(self._everything(host)), signal.SIGCONT)

    def kill(self, host: str) -> None:
        """Pull the plug: `host` loses its processes and its /run, and its connections are never closed."""
        self._ip("switch", f"link delete {host}")
        holder = self.holders.pop(host)
        _end(holder, [holder])

    def restore(self, *hosts: str) -> None:
        """Cancel all Slurm jobs, boot `hosts` afresh whatever befell them, and wait until Slurm is idle."""
        self._check("login", ["scancel", "--user=root"])
        for host in hosts:
            if host in self.holders:
                self.kill(host)
        if hosts:
            # Slurm gives up the jobs of a node that is down, and does not wait to hear from it.
            names = f"NodeName={','.join(hosts)}"
            self._check("login", ["scontrol", "update", names, "State=DOWN", "Reason=reboot"])
        for host in hosts:
            self._boot(host)
        self._await_nodes()
        self._daemons |= {host: set(self._everything(host)) for host in hosts}

    @contextlib.contextmanager
    def own_name_on_loopback(self, *hosts: str) -> Iterator[None]:
        """Each host, by default all, resolves its own name to 127.0.1.1, as Debian's installer arranges."""
        files = {
            host: self.path("switch", f"{config.STATE}/{host}/etc/hosts") for host in hosts or self.hosts
        }
        try:
            for host, file in files.items():  # In place, since a new file would not be the mounted one.
                file.write_text(config.hosts_file(self.hosts, {host: "127.0.1.1"}))
            yield
        finally:
            for file in files.values():
                file.write_text(config.hosts_file(self.hosts))

    @contextlib.contextmanager
    def second_interface(self, *hosts: str) -> Iterator[dict[str, str]]:
        """Each host, by default all, gets an interface that reaches nobody. Gives their addresses.

        To mislead every usual guess, it is listed first, sorts first and has the default route.
        """
        addresses = {}
        with contextlib.ExitStack() as undo:
            for host in hosts or self.hosts:
                network = f"192.168.{self.hosts.index(host)}"
                addresses[host] = f"{network}.2"
                self._ip(host, "link add eno1 index 50 type veth peer name void index 51")
                undo.callback(self._remove_interface, host, self.holders[host])
                self._ip(
                    host,
                    f"address add {network}.2/24 dev eno1",
                    "link set void up",
                    "link set eno1 up",
                    f"route add default via {network}.1",
                )
            yield addresses

    @contextlib.contextmanager
    def side_network(self) -> Iterator[dict[str, str]]:
        """A cable from the login node to each node, like a management network. Gives the nodes' addresses."""
        addresses = {}
        with contextlib.ExitStack() as undo:
            for index, node in enumerate(self.nodes):
                addresses[node] = f"172.20.{index}.2"
                ends = {"login": (f"to-{node}", f"172.20.{index}.1"), node: ("side0", addresses[node])}
                near, far = (
                    f"{name} netns /proc/{self.holders[host]}/ns/net" for host, (name, _) in ends.items()
                )
                self._ip("switch", f"link add {near} type veth peer name {far}")
                undo.callback(self._ip, node, "link delete side0")
                for host, (name, address) in ends.items():
                    self._ip(host, f"address add {address}/24 dev {name}", f"link set {name} up")
            yield addresses

    @contextlib.contextmanager
    def apart(self, one: str, other: str) -> Iterator[None]:
        """The two have no route to each other, and keep those to all the rest."""
        with contextlib.ExitStack() as undo:
            for host, peer in ((one, other), (other, one)):
                self._ip(host, f"route add unreachable {self.address(peer)}")
                undo.callback(self._ip, host, f"route delete {self.address(peer)}")
            yield

    @contextlib.contextmanager
    def login_noise(
        self,
        banner: str = "Authorised use only.\n",
        bashrc: str = "echo Loading modules; echo 'quota: 91% used' >&2; printf 'no newline'\n",
    ) -> Iterator[None]:
        """Every ssh login shows `banner`, and its shell runs `bashrc` before the command."""
        state = self.path("switch", config.STATE)
        files = {state / "banner": banner, state / "home/.bashrc": bashrc}
        try:
            for file, text in files.items():
                file.write_text(text)
            yield
        finally:
            for file in files:
                file.unlink(missing_ok=True)

    def _remove_interface(self, host: str, holder: int) -> None:
        if self.holders.get(host) == holder:  # A reboot has removed it already.
            self._ip(host, "link delete eno1")

    def _holder(self, host: str) -> int:
        if host not in self.holders:
            raise ClusterError(f"{host} is not running; these are: {', '.join(self.holders) or 'none'}")
        return self.holders[host]

    def _hold(self, host: str, *arguments: str) -> None:
        done = subprocess.run(
            [*_script("holder.py"), *arguments],
            stdin=subprocess.DEVNULL,
            env={},
            capture_output=True,
            text=True,
            timeout=_DEADLINE,
        )
        if not done.stdout:
            raise ClusterError(f"{host} did not start:\n{done.stderr}")
        self.holders[host] = int(done.stdout)

    def _boot(self, host: str) -> None:
        index = self.hosts.index(host)
        self._hold(host, "node", config.STATE, str(self.holders["switch"]), host)
        inside = f"eth0 index 100 address {config.hardware_address(index)}"
        self._ip(
            "switch",
            f"link add {host} index {1000 + index} type veth "
            f"peer name {inside} netns /proc/{self.holders[host]}/ns/net",
            f"link set {host} master wire up",
        )
        self._check(host, ["sh"], input=config.network_script(index, len(self.hosts)))
        self._start_daemons(host)

    def _start_daemons(self, host: str) -> None:
        index = self.hosts.index(host)
        self._check(host, ["sh"], input=config.boot_script(index, self._gpus))
        ports = {22, 6818 if index else 6817}
        _await(lambda: ports <= self._listening(host), lambda: f"{host}'s daemons:\n{self._logs(host)}")

    def _listening(self, host: str) -> set[int]:
        tables = Path(f"/proc/{self.holders[host]}/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}

    def _logs(self, host: str) -> str:
        return "".join(log.read_text() for log in self.path(host, "/run").glob("*.log"))

    def _await_nodes(self) -> None:
        def states() -> str:
            return self._check("login", ["sinfo", "--noheader", "--Node", "--format=%N %t"])

        wanted = {f"{node} idle" for node in self.nodes}
        _await(lambda: wanted <= set(states().splitlines()), lambda: f"Slurm's nodes to be idle:\n{states()}")

    def _ip(self, host: str, *commands: str) -> None:
        self._check(host, ["ip", "-batch", "-"], input="\n".join(commands) + "\n")

    def _check(self, host: str, argv: Argv, **options: Any) -> str:
        done = self.run(host, argv, {"PATH": config.SYSTEM_PATH}, cwd="/", **options)
        if done.returncode:
            raise ClusterError(f"{argv} failed on {host} with status {done.returncode}:\n{done.stderr}")
        return done.stdout

    def _everything(self, host: str) -> list[int]:
        if host in self.hosts and host not in self.holders:
            return []
        return _members({os.readlink(f"/proc/{self._holder(host)}/ns/pid")})


def _script(name: str) -> list[str]:
    return [sys.executable, "-BES", str(Path(__file__).with_name(name))]


def _members(namespaces: set[str]) -> list[int]:
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            # A zombie keeps its PID namespace, but has no mount namespace.
            if os.readlink(f"/proc/{entry}/ns/pid") in namespaces and os.readlink(f"/proc/{entry}/ns/mnt"):
                found.append(int(entry))
    return sorted(found)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _end(holder: int, doomed: Sequence[int]) -> None:
    """Kill a process 1, and wait until the PID namespaces of `doomed` are empty."""
    with contextlib.ExitStack() as stack:
        namespaces = set()
        for pid in doomed:
            with contextlib.suppress(FileNotFoundError):
                # While it is open, its number cannot pass to another cluster's namespace.
                handle = stack.enter_context(open(f"/proc/{pid}/ns/pid", "rb"))
                namespaces.add(os.readlink(f"/proc/self/fd/{handle.fileno()}"))
        _signal({holder}, signal.SIGKILL)
        _await(lambda: not _members(namespaces), lambda: f"the end of {_members(namespaces)}")


def _await(condition: Callable[[], bool], describe: Callable[[], str], pause: float = 0.02) -> None:
    deadline = time.monotonic() + _DEADLINE
    while not condition():
        if time.monotonic() > deadline:
            raise ClusterError(f"waited {_DEADLINE} s for {describe()}")
        time.sleep(pause)
