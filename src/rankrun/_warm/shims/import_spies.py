"""Shows what an import reads and says, where Python has no hook for that, or none that can be removed.

For as long as a `with` lasts, it changes the class of `os.environ` and `os.environb`. It replaces
`sys.argv`, `open`, `stat`, `listdir`, `scandir` and `sched_getaffinity` of `os`, `atexit.register`,
`tempfile.mkdtemp`, the standard streams' methods, several methods of `logging.Logger` and the private
`warnings._showwarnmsg_impl`. A module that takes one of these names meanwhile keeps the spy, which
afterwards only passes its calls on.
"""

import atexit
import builtins
import io
import os
import sys
import warnings
import weakref
from collections import UserList
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from operator import getitem
from types import FrameType
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"

Note = Callable[..., object]
_private_warnings: Any = warnings


def _ignore(*_: object) -> None:
    pass


class _Copied(str):
    """A variable's value in a copy of them all. A weak reference to it shows whether it has been kept."""

    def __reduce__(self) -> Any:
        return str, (str(self),)


@contextmanager
def variables(read: Note, written: Note = _ignore, searched: Note = _ignore) -> Iterator[None]:
    """Notes each name that os.environ is asked for or given.

    Libraries go through all variables in search of some prefix, which is no use of each. `searched` gets the
    frame that does so, and may return a function for the names whose values are still held at the end.
    Without one, those count as read.
    """
    environ = os.environ
    plain: Any = type(environ)
    plain_bytes: Any = type(os.environb)
    copies: list[tuple[str, weakref.ref[_Copied], Any]] = []
    in_turn: list[tuple[str, Any]] = []  # what a search will ask for, the next one last

    class NotingEnviron(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not (in_turn and in_turn[-1][0] is name):
                if isinstance(name, str):  # subprocess tries bytes too, and expects a TypeError
                    read(name)
                return super().__getitem__(name)
            value = _Copied(super().__getitem__(name))
            copies.append((name, weakref.ref(value), in_turn.pop()[1]))
            return value

        def __setitem__(self, name: str, value: str) -> None:
            written(name, value, sys._getframe(1))
            super().__setitem__(name, value)

        def __iter__(self) -> Any:
            names, kept = list(super().__iter__()), searched(sys._getframe(1)) or read
            in_turn[:] = ((name, kept) for name in reversed(names))
            return iter(names)

    class NotingBytes(plain_bytes):  # type: ignore[misc]
        def __getitem__(self, name: bytes) -> Any:
            read(os.fsdecode(name))
            return super().__getitem__(name)

        def items(self) -> Any:
            """Notes nothing, since rankrun's pytest plugin takes its copy in this way."""
            return self._data.items()

    environ.__class__, os.environb.__class__ = NotingEnviron, NotingBytes
    try:
        yield
    finally:
        environ.__class__, os.environb.__class__ = plain, plain_bytes
    for name, value, kept in copies:
        if value() is not None:
            kept(name)


@contextmanager
def arguments(used: Note) -> Iterator[None]:
    """Notes "name" where only sys.argv[0] is looked at, and "arguments" for any other use."""

    def note(method: str, *args: object) -> None:
        used("name" if (method, args) == ("__getitem__", (0,)) else "arguments")

    plain = sys.argv
    spy = sys.argv = _noting(list, note)(plain)
    try:
        yield
    finally:
        plain[:] = list.__iter__(sys.argv)
        spy.__class__, sys.argv = _noting(list, _ignore), plain


@contextmanager
def cpus(used: Note) -> Iterator[None]:
    """Notes "CPU count" where the affinity is asked for, and "CPUs" where more than its length is used."""
    kind = _noting(set, lambda method, *_: method == "__len__" or used("CPUs"))

    def ask(plain: Any, pid: int) -> Any:
        used("CPU count")
        return kind(plain(pid))

    with _replacing(os, "sched_getaffinity", ask):
        yield


@contextmanager
def files(used: Note) -> Iterator[None]:
    """Notes each path that is opened for reading or looked for, and whether it is listed."""

    def open_(plain: Any, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "r" in mode and "+" not in mode:
            used(file)
        return plain(file, mode, *args, **options)

    def look(listed: bool, plain: Any, /, path: Any = ".", **options: Any) -> Any:
        if options.get("dir_fd") is None:
            used(path, listed)
        return plain(path, **options)

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.enter_context(_replacing(module, "open", open_))
        for name in ("stat", "listdir", "scandir"):
            stack.enter_context(_replacing(os, name, partial(look, name != "stat")))
        yield


@contextmanager
def standard_input(wanted: Note) -> Iterator[None]:
    """Calls `wanted` in place of each read."""
    with ExitStack() as stack:
        for stream in (sys.stdin, sys.stdin.buffer):
            for name in ("read", "readline", "readlines"):
                stack.enter_context(_replacing(stream, name, lambda *_: wanted()))
        yield


@contextmanager
def exit_handlers(wanted: Callable[[str], bool], later: Note) -> Iterator[None]:
    """Hands to `later` the registration of each handler that a wanted module asks for."""

    def register(plain: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        if not wanted(str(sys._getframe(2).f_globals.get("__name__"))):
            return plain(function, *args, **options)
        later(partial(plain, function, *args, **options))
        return function

    with _replacing(atexit, "register", register):
        yield


@contextmanager
def output(later: Note, unlogged: Note, used: Note) -> Iterator[None]:
    """Hands to `later`, in order, a function that says each thing that is printed or logged.

    Those obey the streams and levels of the moment at which they are called. `unlogged` gets the logger and
    level of each message that is not made, and `used` gets "log handlers" where a library asks for any.
    """
    import logging

    def write(stream: str, plain: Any, text: str) -> int:
        later(lambda: getattr(sys, stream).write(text))
        return len(text)

    def write_bytes(plain: Any, data: bytes) -> int:
        later(partial(plain, bytes(data)))
        return len(data)

    def handle(plain: Any, logger: Any, record: Any) -> None:
        later(lambda: logger.isEnabledFor(record.levelno) and plain(logger, record))

    def is_enabled(plain: Any, logger: Any, level: int) -> Any:
        if not (enabled := plain(logger, level)):
            unlogged(logger, level)
        return enabled

    def set_level(plain: Any, logger: Any, level: Any) -> None:
        plain(logger, level)
        later(partial(plain, logger, level))

    def has_handlers(plain: Any, logger: Any) -> Any:
        used("log handlers")
        return plain(logger)

    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stack.enter_context(_replacing(getattr(sys, name), "write", partial(write, name)))
            stack.enter_context(_replacing(getattr(sys, name).buffer, "write", write_bytes))
        spies: dict[str, Note] = {
            "handle": handle,
            "isEnabledFor": is_enabled,
            "setLevel": set_level,
            "hasHandlers": has_handlers,
        }
        for name, spy in spies.items():
            stack.enter_context(_replacing(logging.Logger, name, spy))
        yield


@contextmanager
def warned(later: Note) -> Iterator[None]:
    """Likewise for each warning that would be shown."""

    def show(plain: Any, warning: Any) -> None:
        later(partial(_warn_again, warning, _module_with(warning.filename)))

    with _replacing(warnings, "_showwarnmsg_impl", show):
        yield


class _LoggerHandlers(UserList[Any]):
    """Whichever list a logger has at the moment. Newer Pythons make another to remove a handler."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self._logger.handlers

    def __iter__(self) -> Iterator[Any]:
        yield from self.data

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy


@contextmanager
def log_handlers(changing: Note) -> Iterator[None]:
    """Notes, once for each logger but the root, its list of handlers before that is changed."""
    import logging

    seen = {logging.root}

    def change(plain: Any, logger: Any, handler: Any) -> None:
        if logger not in seen:
            seen.add(logger)
            changing(_LoggerHandlers(logger))
        plain(logger, handler)

    with (
        _replacing(logging.Logger, "addHandler", change),
        _replacing(logging.Logger, "removeHandler", change),
    ):
        yield


@contextmanager
def temporary_folders(made: Note) -> Iterator[None]:
    import tempfile

    def make(plain: Any, /, *args: Any, **options: Any) -> Any:
        made(os.fsdecode(folder := plain(*args, **options)))
        return folder

    with _replacing(tempfile, "mkdtemp", make):
        yield


def standard_tables() -> dict[str, Any]:
    """Gives, by what a user calls them, the standard library's containers that imports add to."""
    import copyreg
    import logging
    import multiprocessing

    return {
        "sys.meta_path": sys.meta_path,
        "sys.path_hooks": sys.path_hooks,
        "logging": _LoggerHandlers(logging.root),
        "copyreg": copyreg.dispatch_table,
        "the start method": vars(vars(multiprocessing.context)["_default_context"]),
    }


def set_warning_filters(filters: list[Any]) -> None:
    # At exit, Python obeys whichever list its last warning met, and a library may have put one in place for
    # a moment. So this one is made to meet a warning.
    _private_warnings.filters[:] = [("ignore", None, Warning, None, 0)]
    warnings.warn_explicit("", Warning, "", 0)
    _private_warnings.filters[:] = filters
    _private_warnings._filters_mutated()


def _module_with(file: str) -> str:
    """Names the running module that has this file, which a filter may match."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != file:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else file


def _warn_again(warning: Any, module: str) -> None:
    file, line, frame = warning.filename, warning.lineno, sys._getframe()
    if module.startswith("rankrun."):  # its stacklevel meant the importer
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("rankrun.", "importlib")):
            frame = frame.f_back
        file, line, module = frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(warning.message, warning.category, file, line, module)


def _noting(base: type, note: Note) -> Any:
    """Makes a subclass whose methods call `note` first."""

    def wrap(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            note(name, *args)
            return getattr(base, name)(self, *args)

        return method

    names = "__len__ __iter__ __getitem__ __contains__ __eq__ __repr__ index count copy".split()  # noqa: SIM905
    return type(base.__name__, (base,), {name: wrap(name) for name in names if hasattr(base, name)})


class _FunctionSpy(partial[Any]):
    """Stands in for a function. A library that keeps it must be able to compare and pickle it as that one."""

    __wrapped__: Any

    def __get__(self, instance: object, owner: object = None) -> Any:
        """A class that takes a builtin as an attribute does not expect it to become a method."""
        return self

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return getitem, ([self.__wrapped__], 0)


@contextmanager
def _replacing(owner: Any, name: str, spy: Callable[..., Any]) -> Iterator[None]:
    """Has `spy` take each call of a function, with the plain function ahead of the arguments."""
    plain, was_own, active = getattr(owner, name), name in vars(owner), True

    def call(*args: Any, **options: Any) -> Any:
        return spy(plain, *args, **options) if active else plain(*args, **options)

    stand_in = update_wrapper(call if isinstance(owner, type) else _FunctionSpy(call), plain)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        active = False
        if vars(owner).get(name) is stand_in:
            setattr(owner, name, plain) if was_own else delattr(owner, name)
