"""The job's TCPStore, on the port that rank 0's agent reserved.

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
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankrun._environ.network import listen_everywhere
from rankrun._rank.exit import quick
from rankrun._rank.link import AgentLink
from rankrun._rank.shims.reducer import outlive_reducers
from rankrun._rank.store_host import StoreHost
from rankrun._rank.timeouts import may_be_caught
from rankrun._wire.messages import Joining

# Under torchrun every rank takes a while to finalize. Programs rely on that without knowing it: gloo fails
# a peer that is still connecting to a rank that has gone.
_LINGER = 1.0
_RENDEZVOUS = "torch.distributed.rendezvous"
_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")

Address = tuple[object, str]


def attend(link: AgentLink) -> None:
    def wrap(module: ModuleType) -> None:
        outlive_reducers()
        if real := getattr(module, "TCPStore", None):
            vars(module)["TCPStore"] = _Opener(link, real).open
            quick.rule_out_by(module.FileStore, "__init__")  # its destructor removes the file

    if _RENDEZVOUS in sys.modules:
        wrap(sys.modules[_RENDEZVOUS])
    else:
        sys.meta_path.insert(0, _AfterImport(_RENDEZVOUS, wrap))


class _Opener:
    def __init__(self, link: AgentLink, real: Any) -> None:
        self._link, self._real = link, real
        self._chosen: Address | None = None  # by the program
        self._meetings: dict[Address, int] = {}  # of all ranks, so far
        self._served: dict[Address, object] = {}  # with the host, or the store itself
        self._host: StoreHost | None = None
        if link.end_fd is not None and link.in_rank and link.variables["WORLD_SIZE"] != "1":
            with suppress(OSError):  # no more processes: the store then lasts as long as this one
                self._host = StoreHost(partial(make_store, real), link.end_fd)
                self._connect_to_host()

    def open(self, *args: Any, **options: Any) -> Any:
        link, wanted = self._link, _address(options.get("host_name"), options.get("port"))
        jobs, named = (
            _address(env.get("MASTER_ADDR"), env.get("MASTER_PORT")) for env in (link.variables, os.environ)
        )
        if args or not link.in_rank or wanted not in (jobs, named):
            return self._real(*args, **options)
        everyone = options.get("world_size") == int(link.variables["WORLD_SIZE"])
        timeout = options.get("timeout")
        if everyone and not (timeout and may_be_caught(timeout.total_seconds())):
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

    def _join(self, address: Address, options: dict[str, Any], everyone: bool) -> Any:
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
        try:
            listener = self._listen(int(options["port"]))
        except OSError:  # torch explains, or shares a store that the program has there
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
        link = self._link
        if link.port_fd is None or str(port) != link.variables["MASTER_PORT"]:
            return listen_everywhere(port)
        with socket.socket(fileno=link.port_fd) as reserved:
            link.port_fd = None
            reserved.listen(socket.SOMAXCONN)
            return reserved.dup()

    def _connect_to_host(self) -> None:
        """torch lets a process open again a store that it serves, which would now find its port taken."""
        plain = self._real.__init__

        def init(store: object, *args: Any, **options: Any) -> None:
            given = dict(zip(_PARAMETERS, args, strict=False)) | options
            hosted = [port for (_, port), server in self._served.items() if server is self._host]
            if given.get("is_master") and str(given.get("port")) in hosted:
                args, options = (), given | {"is_master": False}
            plain(store, *args, **options)

        self._real.__init__ = init


def _address(host: object, port: object) -> Address:
    """Many programs set MASTER_ADDR to localhost, whatever their launcher said."""
    return "127.0.0.1" if host == "localhost" else host, str(port)


def make_store(kind: Callable[..., Any], **options: Any) -> Any:
    """Before torch 2.8 only the plain backend takes a listening socket, and the other logs an error."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if options.get("master_listen_fd") is not None and version < (2, 8):
        options["use_libuv"] = False
    return kind(**options)


def meet(store: Any, name: str, size: int, *, wait: bool = True) -> None:
    """A barrier that needs no group."""
    if store.add(f"rankrun/{name}", 1) == size:
        store.set(f"rankrun/all-{name}", "")
    if wait:
        store.wait([f"rankrun/all-{name}"])


def await_listener(address: tuple[str, int], seconds: float) -> None:
    """Leaves all errors but a refusal, and the end of the time-out, for the framework to report."""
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


class _AfterImport:
    """A finder that calls back when one module has been imported, and then removes itself."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
