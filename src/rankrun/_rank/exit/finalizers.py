"""Calls __del__ methods where Python's exit is skipped, or would miss them or come too late.

A __del__ may flush a file or join a collective. Python calls it once modules are being cleared, by when
a rank has told the driver that it is done. So the rank finds these objects itself, and calls each owner
before what it owns, as freeing them would.
"""

import _thread
import gc
import io
import sys
from types import CodeType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from rankrun._rank.link import AgentLink
from rankrun._rank.shims import python_exit
from rankrun._rank.stack import module_of, outwards

_OWNERSHIP_DEPTH = 8
_MOST_SEARCHED = 1000


def finalize_objects(young: object, *, everything: bool) -> None:
    """Calls each __del__ while it still finds its globals and its peers. `young` was made after the fork.

    Unless it is to be `everything`, only the program's own run, after those of their owners. Files then stay
    open for the native objects that write to them.
    """
    python_exit.silence_daemon_threads()
    objects = gc.get_objects()
    if id(young) not in map(id, objects):  # the program has frozen its own objects along with the template's
        gc.unfreeze()
        objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if has_finalizer(kind)}
    own = set() if everything else set(filter(_has_programs_finalizer, kinds))
    if not (everything or own):
        return
    held = _held_by_other_threads()
    candidates = (item for item in objects if type(item) in kinds and id(item) not in held)
    pending = {id(item): item for item in candidates if not _may_be_busy(item)}
    # A __del__ may print, so what is behind the standard streams goes last, and their own files never.
    streams = [sys.stdin, sys.stdout, sys.stderr, sys.__stdin__, sys.__stdout__, sys.__stderr__]
    in_use = _owners_first(streams, pending)
    last = [
        item for item in in_use if pending.pop(id(item), None) is not None and not _is_standard_file(item)
    ]
    order = _owners_first(list(pending.values()), pending)
    for item in [*order, *last] if everything else _with_owners(own, order):
        python_exit.call_finalizer(item)


def program_has_finalizers() -> bool:
    """Whether an object that has not been frozen has a __del__ that is no library's."""
    return any(map(_has_programs_finalizer, filter(has_finalizer, set(map(type, gc.get_objects())))))


def hold_threads_modules() -> bool:
    """Holds the program's modules in which a daemon thread runs, and returns whether there are any.

    Python would never free their globals, but it does clear those of a module that is still referred to.
    """
    frames = (frame for innermost in frames_of_other_threads() for frame in outwards(innermost))
    names = {module_of(frame) for frame in frames if _is_programs(frame.f_code)}
    python_exit.never_free([sys.modules.get(name) for name in names])
    return bool(names)


def frames_of_other_threads() -> list[FrameType]:
    """Returns the innermost frame of each of the program's other threads."""
    ours = (_thread.get_ident(), AgentLink.current and AgentLink.current.own_thread)
    return [frame for thread, frame in sys._current_frames().items() if thread not in ours]


def _held_by_other_threads() -> dict[int, object]:
    """Returns by id what daemon threads are using, which Python never finalizes. The link is among it."""
    found: list[object] = []
    for thread, innermost in sys._current_frames().items():
        frame = None if thread == _thread.get_ident() else innermost
        while frame:
            found += frame.f_locals.values() if frame.f_locals is not frame.f_globals else ()
            frame = frame.f_back
    held: dict[int, object] = {}
    while found:
        new = {id(item): item for item in found if id(item) not in held and _leads_on(item)}
        held |= new
        found = gc.get_referents(*new.values())
    return held


def _leads_on(item: Any) -> bool:
    """Whether a search goes on through this. It stays out of a module's globals, which Python clears."""
    kind = type(item)
    if kind is dict:
        return "__builtins__" not in item and "__spec__" not in item
    return gc.is_tracked(item) and not issubclass(kind, ModuleType | type | FrameType | FunctionType)


def _may_be_busy(item: Any) -> bool:
    """Whether another thread may be inside this object.

    Closing a stream waits for a thread that is reading it, and such a stream has nothing to save.
    """
    if type(item) is GeneratorType:
        return item.gi_running
    if type(item) is CoroutineType:
        return item.cr_running
    try:
        is_stream = type(item) in (io.TextIOWrapper, io.BufferedReader, io.BufferedRWPair)
        return is_stream and item.readable() and not item.seekable()
    except (OSError, ValueError):
        return False


def has_finalizer(kind: type) -> bool:
    return any("__del__" in vars(base) for base in type.mro(kind) if base is not object)


def _has_programs_finalizer(kind: type) -> bool:
    method = next(vars(base)["__del__"] for base in type.mro(kind) if "__del__" in vars(base))
    return type(method) is FunctionType and _is_programs(method.__code__)


def _is_programs(code: CodeType) -> bool:
    from rankrun._model.stacks import is_library

    return not is_library(code.co_filename)


def _with_owners(kinds: set[type], order: list[Any]) -> list[Any]:
    """Keeps, in their order, the objects of these classes and whatever owns them."""
    chosen: set[int] = set()
    for item in reversed(order):
        if type(item) in kinds or (chosen and not chosen.isdisjoint(map(id, near(item)))):
            chosen.add(id(item))
    return [item for item in order if id(item) in chosen]


def _is_standard_file(item: Any) -> bool:
    try:
        return item.fileno() in (0, 1, 2)
    except Exception:
        return False


def _owners_first(roots: list[Any], among: dict[int, Any]) -> list[Any]:
    """Orders the roots and what they own, so that an archive is closed before the file under it."""
    order, seen = [], set()
    stack = [(root, False) for root in roots]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            stack.append((item, True))
            stack += [(owned, False) for owned in near(item) if id(owned) in among]
    return order[::-1]


def near(item: Any) -> list[Any]:
    """Returns what an object refers to, directly or through a few others. A data set is not searched."""
    found = {id(item): item}
    level = [item]
    for depth in range(_OWNERSHIP_DEPTH):
        if depth > 2 and len(level) > _MOST_SEARCHED:
            break
        referents = gc.get_referents(*level)
        new = {id(inner): inner for inner in referents if id(inner) not in found and _leads_on(inner)}
        found |= new
        level = list(new.values())
    return list(found.values())
