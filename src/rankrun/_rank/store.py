"""The job's TCPStore, which rank 0 hosts on the port that its agent reserved.

Left to itself, torch's store listens on every interface, ends with rank 0's group while peers may
still need it, and makes a client that comes too early sleep for up to a second. So when a program
opens the store at the job's own address, it gets one made here, and rank 0's process stays for as long as
any rank runs. Any other store is torch's own.
"""

import ctypes
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankrun import _kernel
from rankrun._rank import quick_exit
from rankrun._rank.finalizers import never_free
from rankrun._rank.link import Link
from rankrun._rank.probe import may_be_caught
from rankrun._rank.reducer import outlive_reducers
from rankrun._wire.messages import Joining

# Under torchrun every rank takes a while to finalize. Programs rely on that without knowing it: gloo fails
# a peer that is still connecting to a rank that has gone.
_LINGER = 1.0
_SCHEDULERS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_RENDEZVOUS = "torch.distributed.rendezvous"
_hosted: list[Any] = []
_meetings = itertools.count()


def attend(link: Link, on_hosting: Callable[[], object]) -> None:
    def wrap(module: ModuleType) -> None:
        outlive_reducers()
        if real := getattr(module, "TCPStore", None):
            vars(module)["TCPStore"] = lambda *args, **options: _open(link, real, args, options, on_hosting)
            quick_exit.rule_out_by(module.FileStore, "__init__")  # its destructor removes the file
            _prepare_to_outlast(link)

    if _RENDEZVOUS in sys.modules:
        wrap(sys.modules[_RENDEZVOUS])
    else:
        sys.meta_path.insert(0, _AfterImport(_RENDEZVOUS, wrap))


def outlast(link: Link) -> None:
    """Wait for the other ranks with the GIL held, so that the program's threads do nothing more."""
    _arm(link)
    _kernel.libc.read(link.release_fd, ctypes.create_string_buffer(1), ctypes.c_size_t(1))


def outlast_python(link: Link) -> None:
    """Have the process wait for the other ranks once Python has finalized, and so closed all files."""
    never_free(_hosted.copy())
    _arm(link)


def _prepare_to_outlast(link: Link) -> None:
    """Register an exit handler that reads the agent's pipe, which does not block unless it is armed.

    Handlers run newest first: those of later libraries come before the wait, and torch's own after it.
    """
    if link.release_fd is not None:
        os.set_blocking(link.release_fd, False)
        fdopen, at_exit = _kernel.libc["fdopen"], _kernel.libc["__cxa_atexit"]
        fdopen.restype = ctypes.c_void_p
        if pipe := fdopen(link.release_fd, b"r"):
            at_exit(_kernel.libc.fgetc, ctypes.c_void_p(pipe), None)
            at_exit(_kernel.libc.fflush, None, None)


def _arm(link: Link) -> None:
    """A signal to all of a job's processes is meant for the ranks that still run, which need the store."""
    assert link.release_fd is not None
    os.set_blocking(link.release_fd, True)
    for number in _SCHEDULERS_SIGNALS:
        with suppress(ValueError):  # not the main thread
            signal.signal(number, signal.SIG_IGN)


def _open(
    link: Link,
    real: Callable[..., Any],
    args: Sequence[Any],
    options: dict[str, Any],
    on_hosting: Callable[[], object],
) -> Any:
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
    link.linger = _LINGER
    if options.get("is_master") and link.release_fd is not None and not link.hosts_store:
        link.hosts_store = True
        on_hosting()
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
