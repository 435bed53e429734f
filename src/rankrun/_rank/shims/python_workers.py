"""Finds a rank's threads and children, and those that its main thread waits for, without disturbing any.

Python's own lists take a lock or collect exit statuses. So this reads `threading._active`, a thread's
`_target` and multiprocessing's `_children`, and knows the functions in which Python's exit waits for them. It
wraps `Thread.start`, since a thread that runs only a library's code has no line of the program's to show.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any, NamedTuple

APPLIES_TO = "CPython 3.10 to 3.15"

_KINDS = (("threading", "Thread"), ("multiprocessing.process", "BaseProcess"), ("subprocess", "Popen"))
_JOINS_THREADS, _JOINS_CHILDREN = ("threading", "_shutdown"), ("multiprocessing.util", "_exit_function")
_WAITERS = ("threading", "queue", "selectors", "subprocess", "multiprocessing", "concurrent")
_MOST_SEARCHED = 1000
_ORIGIN = "_rankrun_origin"


class Strand(NamedTuple):
    """A thread or a child process."""

    name: str
    thread: int  # Python's id
    pid: int
    is_awaited: bool
    native_target: str = ""  # the function that a thread was started on, if that has no frame
    origin: Any = None  # where a thread was started


def note_origins(stack_of: Callable[[FrameType], object]) -> None:
    """Has each thread that could hold up Python's exit remember where it was started."""
    plain = threading.Thread.start

    @functools.wraps(plain)
    def start(self: threading.Thread) -> None:
        if vars(self).get("_daemonic") is False:
            vars(self)[_ORIGIN] = stack_of(sys._getframe())
        plain(self)

    threading.Thread.start = start  # type: ignore[method-assign]


def everyone(awaited: list[Any]) -> list[Strand]:
    """Lists the threads other than the main one, multiprocessing's children, and any that are awaited."""
    chosen = set(map(id, awaited))
    found = []
    for one in _threads():
        target = _native_name(getattr(one, "_target", None))
        found.append(Strand(one.name, one.ident, 0, id(one) in chosen, target, vars(one).get(_ORIGIN)))
    for one in {id(one): one for one in (*_children(), *awaited)}.values():
        if pid := getattr(vars(one).get("_popen", one), "__dict__", {}).get("pid"):
            found.append(Strand(vars(one).get("_name", ""), 0, pid, id(one) in chosen))
    return found


def awaited_in(stack: list[FrameType]) -> list[Any]:
    """Returns the threads and processes that this stack, innermost first, is waiting for.

    That is one whose own method is running. Or they are those of an installed library's object, such as a
    DataLoader's iterator, whose method waits in the standard library.
    """
    kinds = tuple(getattr(sys.modules[home], name, ()) for home, name in _KINDS if home in sys.modules)
    for depth, frame in enumerate(stack):
        if _place(frame) == _JOINS_THREADS:
            return [*_holding_threads(), *_holding_children()]
        is_standard = _place(frame)[0].partition(".")[0] in _WAITERS
        if not (is_standard or (depth and "-packages/" in frame.f_code.co_filename)):
            break
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if not is_standard:
            return [one for one in _parts_of(owner) if issubclass(type(one), kinds)]
        if issubclass(type(owner), kinds):
            return [owner, *_holding_threads(), *_holding_children()] if is_ending(stack) else [owner]
    return []


def is_ending(stack: list[FrameType]) -> bool:
    """Whether this is a main thread that has run its program, and waits for threads or children."""
    return any(_place(frame) in (_JOINS_THREADS, _JOINS_CHILDREN) for frame in stack)


def may_linger() -> bool:
    """Whether Python's exit has a thread or a child to wait for."""
    return bool(_holding_threads() or _holding_children())


def _holding_threads() -> list[Any]:
    return [one for one in _threads() if not one.daemon]


def _holding_children() -> list[Any]:
    return [one for one in _children() if not one.daemon]


def _threads() -> list[Any]:
    return [one for one in list(vars(threading)["_active"].values()) if one is not threading.main_thread()]


def _children() -> list[Any]:
    return list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))


def _parts_of(owner: object) -> list[Any]:
    """Returns an object's attributes, and what is in those that are lists. It runs none of its code."""
    try:
        values = list(object.__getattribute__(owner, "__dict__").values())
    except AttributeError:
        return []
    return values + [item for value in values if type(value) is list for item in value[:_MOST_SEARCHED]]


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _native_name(target: object) -> str:
    if type(target) is not BuiltinFunctionType:
        return ""
    return f"{target.__module__}.{target.__qualname__}".removeprefix("None.")
