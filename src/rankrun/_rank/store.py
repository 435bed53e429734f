"""Provides the job's TCPStore, on the port that rank 0's agent reserved.

Left to itself, torch's store listens on every interface, ends with rank 0's group while peers may
still need it, and makes a client that comes too early sleep for up to a second. So when a program
opens the store at the job's address, or at the first that it puts in MASTER_ADDR and MASTER_PORT itself, it
gets one made here. Any other store is torch's own.
"""

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from rankrun._environ.network import LOOPBACK, listen_everywhere
from rankrun._rank.exit import quick
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import c10d, older_gloo, tcp_store
from rankrun._rank.shims.reducer import outlive_reducers
from rankrun._rank.shims.tcp_store import make_store
from rankrun._rank.stack import module_of, outwards
from rankrun._rank.store_host import StoreHost
from rankrun._wire.rank_messages import Joining

# Under torchrun every rank takes a while to finalize. Programs rely on that without knowing it: gloo fails
# a peer that is still connecting to a rank that has gone.
_LINGER = 1.0


Address = tuple[object, str]

# The functions that make torch's default group, each with its module. rankrun.init() adds itself.
group_makers = [("init_process_group", c10d.MODULE)]
# Each gets the store's options and the rank that the program gave, before the default group's store opens.
before_meeting: list[Callable[[dict[str, Any], int], object]] = []


def provide(link: AgentLink) -> None:
    """Arranges to patch torch.distributed as soon as it is loaded, which in a warm rank it is already."""

    def patch(rendezvous: ModuleType) -> None:
        outlive_reducers()
        older_gloo.modernize()
        tcp_store.replace(rendezvous, lambda real: _Opener(link, real).open)
        tcp_store.on_file_store(rendezvous, note_file)

    def note_file(file: object) -> None:
        if not link.leave_to_caller(str(file)):
            quick.rule_out()  # the store's destructor removes it

    tcp_store.when_loaded(patch)


class _Opener:
    """Opens the stores that torch asks for. `real` is torch's own TCPStore."""

    def __init__(self, link: AgentLink, real: Any) -> None:
        self._link, self._real = link, real
        self._chosen: Address | None = None  # the first that the program put in the variables itself
        self._meetings: dict[Address, int] = {}  # how often all ranks have met there
        self._served: dict[Address, object] = {}  # by whom: the host, or a store in this process
        self._host: StoreHost | None = None
        if not link.program.meets_by_file:
            self._start_host()

    def _start_host(self) -> None:
        link = self._link
        if link.end_fd is not None and link.in_rank and link.variables["WORLD_SIZE"] != "1":
            with suppress(OSError):  # no more processes: the store then lasts as long as this one
                self._host = StoreHost(partial(make_store, self._real), link.end_fd)
                tcp_store.connect_instead(self._real, self._is_hosted)

    def open(self, *args: Any, **options: Any) -> Any:
        """Stands in for TCPStore. It also tells the driver who is waiting for all ranks to come."""
        link, wanted = self._link, _address(options.get("host_name"), options.get("port"))
        jobs, named = (
            _address(env.get("MASTER_ADDR"), env.get("MASTER_PORT")) for env in (link.variables, os.environ)
        )
        if args or not link.in_rank:
            return self._real(*args, **options)
        caller = sys._getframe(1)
        if (number := tcp_store.rank_given(caller)) is not None and is_making_a_group(caller):
            if wanted == jobs and link.rank != 0 and (number, options["world_size"]) == (0, 1):
                return self._alone(options)
            for callback in before_meeting:
                callback(options, number)
        if wanted not in (jobs, named):
            return self._real(**options)
        everyone = options.get("world_size") == int(link.variables["WORLD_SIZE"])
        timeout = options.get("timeout")
        if everyone and not (timeout and link.may_be_caught(timeout.total_seconds())):
            link.send(Joining(link.rank, finished=False))
        if wanted == jobs:
            options["host_name"] = link.variables["MASTER_ADDR"]
        elif everyone and not self._chosen:
            self._chosen = wanted
        is_ours = wanted in (jobs, self._chosen)
        store = self._join(wanted, options, everyone) if is_ours else self._real(**options)
        if everyone:
            link.send(Joining(link.rank, finished=True))
        link.linger = _LINGER
        return store

    def _alone(self, options: dict[str, Any]) -> Any:
        """Serves a world of one at a free port. torchrun lets every rank make one at the job's address."""
        listener = socket.create_server((LOOPBACK, 0))
        listener.setblocking(True)
        place = {"host_name": LOOPBACK, "port": listener.getsockname()[1]}
        return make_store(self._real, **options | place, master_listen_fd=listener.detach())

    def _join(self, address: Address, options: dict[str, Any], everyone: bool) -> Any:
        """Serves the store at this address, or connects to it. `everyone` if it is for all of the ranks."""
        is_master, meeting = bool(options.get("is_master")), self._meetings.get(address, 0) * everyone
        if meets_here := everyone and (self._link.all_meet or meeting):
            options["wait_for_workers"] = False  # torch looks for them only every 10 ms
        if not is_master:
            seconds = options["timeout"].total_seconds() if options.get("timeout") else 0
            await_listener((options["host_name"], int(options["port"])), min(seconds, 10))
        is_new = is_master and address not in self._served
        store = self._serve(address, options) if is_new else make_store(self._real, **options)
        if meeting:  # a group that follows a destroyed one would dial the addresses that it left
            store = sys.modules["torch.distributed"].PrefixStore(f"rankrun/{meeting}", store)
        if meets_here:
            meet(store, "arrived", options["world_size"], wait=is_master)
        if everyone:
            self._meetings[address] = meeting + 1
        return store

    def _serve(self, address: Address, options: dict[str, Any]) -> Any:
        """Has the host serve the store, or this process if there is no host or it has gone."""
        if self._link.program.meets_by_file and not self._host:
            self._start_host()
        listener = None
        with suppress(OSError):
            listener = self._listen(int(options["port"]))
        if not listener:  # torch explains, or shares a store that the program has there
            return make_store(self._real, **options)
        listener.setblocking(True)
        with listener:
            if self._host:
                self._served[address] = self._host
                with suppress(OSError):
                    self._host.serve(listener, options)
                    return self._real(**options | {"world_size": None})  # the host has counted this rank
                del self._served[address]
            self._served[address] = make_store(self._real, **options, master_listen_fd=listener.detach())
        return self._served[address]

    def _listen(self, port: int) -> socket.socket:
        """Returns the socket that the agent reserved, if it is for this port, and else a new one."""
        link = self._link
        if link.port_fd is None or str(port) != link.variables["MASTER_PORT"]:
            return listen_everywhere(port)
        with socket.socket(fileno=link.port_fd) as reserved:
            link.port_fd = None
            reserved.listen(socket.SOMAXCONN)
            return reserved.dup()

    def _is_hosted(self, port: str) -> bool:
        return any(served == port and server is self._host for (_, served), server in self._served.items())


def is_making_a_group(frame: FrameType | None) -> bool:
    """Whether the frame is within the call that makes torch's default group."""
    return any((one.f_code.co_name, module_of(one)) in group_makers for one in outwards(frame))


def _address(host: object, port: object) -> Address:
    """Makes an address comparable. Many programs say localhost, whatever their launcher said."""
    return "127.0.0.1" if host == "localhost" else host, str(port)


def meet(store: Any, name: str, size: int, *, wait: bool = True) -> None:
    """Counts this rank in at a barrier that needs no group, and may wait there for the rest."""
    if store.add(f"rankrun/{name}", 1) == size:
        store.set(f"rankrun/all-{name}", "")
    if wait:
        store.wait([f"rankrun/all-{name}"])


def await_listener(address: tuple[str, int], seconds: float) -> None:
    """Waits while connections are refused. The framework reports any other error, and a longer wait."""
    deadline = time.monotonic() + seconds
    pause = 0.001
    while time.monotonic() < deadline:
        try:
            socket.create_connection(address, timeout=5).close()
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.25, 0.05)
            continue
        except OSError:
            pass
        return
