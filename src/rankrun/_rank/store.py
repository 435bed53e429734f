"""The job's TCPStore, which rank 0 hosts on the port that its agent reserved.

Left to itself, torch's store listens on every interface, ends with rank 0's group while peers may
still need it, and makes a client that comes too early sleep for up to a second. So when a program
opens the store at the job's own address, it gets one made here. Any other store is torch's own.
"""

import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankrun._rank.link import Link
from rankrun._rank.probe import may_be_caught
from rankrun._rank.reducer import outlive_reducers
from rankrun._wire.messages import Joining

# Under torchrun the store outlives rank 0, and every rank takes a while to finalize. Programs rely
# on both without knowing it: gloo fails a peer that is still connecting to a rank that has gone.
_HOST_LINGER = 3.0
_PEER_LINGER = 1.0

_RENDEZVOUS = "torch.distributed.rendezvous"
_hosted: list[Any] = []
_meetings = itertools.count()


def attend(link: Link) -> None:
    def wrap(module: ModuleType) -> None:
        outlive_reducers()
        if real := getattr(module, "TCPStore", None):
            vars(module)["TCPStore"] = lambda *args, **options: _open(link, real, args, options)

    if _RENDEZVOUS in sys.modules:
        wrap(sys.modules[_RENDEZVOUS])
    else:
        sys.meta_path.insert(0, _AfterImport(_RENDEZVOUS, wrap))


def _open(link: Link, real: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    wanted = _address(options.get("host_name"), options.get("port"))
    jobs, named = (
        _address(env.get("MASTER_ADDR"), env.get("MASTER_PORT")) for env in (link.variables, os.environ)
    )
    if args or not link.in_rank or wanted not in (jobs, named):
        return real(*args, **options)
    everyone = options.get("world_size") == int(link.variables["WORLD_SIZE"])
    timeout = options.get("timeout")
    if everyone and not (timeout and may_be_caught(timeout.total_seconds())):
        link.send(Joining(link.rank, finished=False))
    store = _open_reserved(link, real, options, everyone) if wanted == jobs else real(**options)
    if everyone:
        link.send(Joining(link.rank, finished=True))
    link.linger = _HOST_LINGER if options.get("is_master") else _PEER_LINGER
    return store


def _address(host: object, port: object) -> tuple[object, str]:
    """Many programs set MASTER_ADDR to localhost, whatever their launcher said."""
    return "127.0.0.1" if host == "localhost" else host, str(port)


def _open_reserved(link: Link, real: Callable[..., Any], options: dict[str, Any], everyone: bool) -> Any:
    address = (link.variables["MASTER_ADDR"], int(link.variables["MASTER_PORT"]))
    options = {**options, "host_name": address[0]}
    to_host = options.get("is_master") and link.port_fd is not None and not _hosted
    if to_host:
        options["master_listen_fd"] = _listen(link)
    elif not options.get("is_master"):
        timeout = options.get("timeout")
        await_listener(address, min(timeout.total_seconds() if timeout else 0, 10))
    meeting = next(_meetings) if everyone else 0
    if meets_here := everyone and (link.all_meet or meeting):
        options["wait_for_workers"] = False  # torch looks for them only every 10 ms
    store = make_store(real, **options)
    if to_host:
        _hosted.append(store)
    if meeting:  # a group that follows a destroyed one would dial the addresses that it left
        store = sys.modules["torch.distributed"].PrefixStore(f"rankrun/{meeting}", store)
    if meets_here:
        meet(store, "arrived", options["world_size"], wait=bool(options.get("is_master")))
    return store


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


def _listen(link: Link) -> int | None:
    assert link.port_fd is not None
    with socket.socket(fileno=os.dup(link.port_fd)) as port:
        try:
            port.listen(socket.SOMAXCONN)
        except OSError:
            return None  # the program has a store of its own there, which torch will share
        return port.detach()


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
