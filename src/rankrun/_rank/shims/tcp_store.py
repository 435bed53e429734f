"""Puts rankrun between `init_process_group` and torch's TCPStore, for the reasons in _rank/store.py.

torch has no hook for the store of env:// and tcp://. So this replaces the name TCPStore in
`torch.distributed.rendezvous` as soon as that is imported, wraps the constructors of TCPStore and FileStore,
and relies on TCPStore's undocumented way with a listening socket. A store is not told the rank that the
program gave, so that is read from its caller's frame.
"""

from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from rankrun._rank import loading
from rankrun._rank.shims import c10d

APPLIES_TO = "torch 2.6 to 2.16"

_RENDEZVOUS = "torch.distributed.rendezvous"
_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")


def when_loaded(callback: Callable[[ModuleType], None]) -> None:
    """Calls back with torch's rendezvous module: now if a template loaded it, or once the program has."""
    loading.when_loaded(_RENDEZVOUS, callback)


def replace(rendezvous: ModuleType, opener_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Has torch open its stores with `opener_for(TCPStore)`, unless it was built without them."""
    if real := getattr(rendezvous, "TCPStore", None):
        vars(rendezvous)["TCPStore"] = opener_for(real)


def rank_given(caller: FrameType) -> int | None:
    """Returns the rank for which this frame is opening a store, if it is torch's."""
    rank = caller.f_locals.get("rank") if caller.f_globals.get("__name__") == _RENDEZVOUS else None
    return rank if isinstance(rank, int) else None


def on_file_store(rendezvous: ModuleType, callback: Callable[[object], None]) -> None:
    """Calls back with its file before each FileStore is made, by anyone."""
    if not (kind := getattr(rendezvous, "FileStore", None)):
        return
    plain = kind.__init__

    def __init__(*args: Any, **options: Any) -> None:
        callback(args[1] if args[1:] else options.get("file_name"))
        plain(*args, **options)

    kind.__init__ = __init__


def connect_instead(kind: Any, is_hosted: Callable[[str], bool]) -> None:
    """Makes a TCPStore that is asked to serve a hosted port connect to it.

    torch lets a process open again a store that it serves. With the server in another process, that would
    find its port taken.
    """
    plain = kind.__init__

    def __init__(store: object, *args: Any, **options: Any) -> None:
        given = dict(zip(_PARAMETERS, args, strict=False)) | options
        if given.get("is_master") and is_hosted(str(given.get("port"))):
            args, options = (), given | {"is_master": False}
        plain(store, *args, **options)

    kind.__init__ = __init__


def make_store(kind: Callable[..., Any], **options: Any) -> Any:
    """Makes a TCPStore, which serves on the socket `master_listen_fd` if there is one.

    Before torch 2.8 only the plain backend takes a listening socket, and libuv's logs an error.
    """
    if options.get("master_listen_fd") is not None and c10d.torch_version() < (2, 8):
        options["use_libuv"] = False
    return kind(**options)
