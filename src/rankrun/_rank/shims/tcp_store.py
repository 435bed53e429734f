"""Puts rankrun between `init_process_group` and torch's TCPStore, for the reasons in _rank/store.py.

torch has no hook for the store of env:// and tcp://. So this replaces the name TCPStore in
`torch.distributed.rendezvous` as soon as that is imported, wraps the constructors of TCPStore and FileStore,
and relies on TCPStore's undocumented way with a listening socket. A store is not told the rank that the
program gave, so that is read from its caller's frame.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

APPLIES_TO = "torch 2.6 to 2.13"

_RENDEZVOUS = "torch.distributed.rendezvous"
_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")


def when_loaded(callback: Callable[[ModuleType], None]) -> None:
    """Calls back with torch's rendezvous module: now if a template loaded it, or once the program has."""
    if _RENDEZVOUS in sys.modules:
        callback(sys.modules[_RENDEZVOUS])
    else:
        sys.meta_path.insert(0, _AfterImport(_RENDEZVOUS, callback))


def notice_loaded() -> None:
    """Calls back now if the module has come into sys.modules without a finder, from a template's shelf."""
    for finder in sys.meta_path[::-1] if _RENDEZVOUS in sys.modules else ():
        if isinstance(finder, _AfterImport):
            sys.meta_path.remove(finder)
            finder.callback(sys.modules[_RENDEZVOUS])


def replace(rendezvous: ModuleType, opener_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Has torch open its stores with `opener_for(TCPStore)`, unless it was built without them."""
    if real := getattr(rendezvous, "TCPStore", None):
        vars(rendezvous)["TCPStore"] = opener_for(real)


def rank_given(caller: FrameType) -> int | None:
    """Returns the rank for which this frame is opening a store, if it is torch's."""
    rank = caller.f_locals.get("rank") if caller.f_globals.get("__name__") == _RENDEZVOUS else None
    return rank if isinstance(rank, int) else None


def on_file_store(rendezvous: ModuleType, callback: Callable[[], None]) -> None:
    """Calls back before each FileStore is made, by anyone."""
    if not (kind := getattr(rendezvous, "FileStore", None)):
        return
    plain = kind.__init__

    def __init__(*args: Any, **options: Any) -> None:
        callback()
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
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if options.get("master_listen_fd") is not None and version < (2, 8):
        options["use_libuv"] = False
    return kind(**options)


class _AfterImport:
    """A finder that calls back when one module has been imported, and then removes itself."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self.callback = name, callback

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
                self.callback(module)

            spec.loader.exec_module = execute_then_call  # type: ignore[method-assign]
        return spec
