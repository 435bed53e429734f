"""Gives elastic_launch's ranks a call whose arguments hold queues, locks or shared memory.

Those need descriptors, and a pickle for each process. So such a call does not travel with the job. Each rank
of each attempt asks the caller for it, and gets what a process of `spawn` gets.
"""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import connection, managers
from types import FunctionType, ModuleType
from typing import Any

from rankrun._model.options import Options
from rankrun.compat._spawn import handing
from rankrun.compat._spawn.shims import spawning


class _Search(pickle.Pickler):
    """Goes through a value as a pickle would, but copies no tensor and moves none to shared memory."""

    found = False

    def persistent_id(self, item: Any) -> object:
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        if isinstance(item, tensor):
            self.found |= item.is_cpu and not item.is_sparse and item.is_shared()
        elif isinstance(item, ctypes.Array | ctypes.Structure) or type(item).__module__ == "ctypes":
            self.found = True
        elif any(kind.__module__.startswith("multiprocessing.") for kind in type(item).__mro__):
            self.found |= not isinstance(item, managers.BaseProxy)
        elif not isinstance(item, type | FunctionType | ModuleType | bytes):
            return None
        return 0


def holds_shared(value: object) -> bool:
    with open(os.devnull, "wb") as nowhere:
        search = _Search(nowhere, pickle.HIGHEST_PROTOCOL)
        with contextlib.suppress(Exception):  # the call's own pickler explains it
            search.dump(value)
    return search.found


@contextlib.contextmanager
def offered(function: Callable[..., Any], args: Sequence[Any], options: Options) -> Iterator[str]:
    """Serves the call meanwhile, and gives the address for `fetch_and_call`."""
    call = handing.SpawnedCall((function, args, {}), options)

    def serve() -> None:
        with door:  # if this thread fails, no rank is left waiting
            while not over.is_set():
                lost = OSError, EOFError, multiprocessing.AuthenticationError  # the verdict says how
                with contextlib.suppress(*lost), door.accept() as line:
                    call.send(line, spawning.lineage_of(multiprocessing.Process(), "spawn"))

    door = handing.listen()
    address, over = os.fsdecode(door.address), threading.Event()
    server = threading.Thread(target=serve, name="rankrun-call", daemon=True)
    server.start()
    try:
        yield address
    finally:
        over.set()
        with contextlib.suppress(OSError):
            connection.Client(address, "AF_UNIX").close()  # which wakes it
        server.join()


def fetch_and_call(address: str) -> Any:
    """Runs in the rank."""
    with handing.dial(address) as line:
        function, args, _ = handing.load(*handing.receive(line))
    return function(*args)
