"""Finds the globals of a script that cannot be pickled. A rank keeps its own, from the script's top level."""

import builtins
import gc
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType

from rankrun._launcher.guards import globals_read
from rankrun._rank.top_level import main_namespace

# Pickles a value without these globals. Gives whether it could, and which of them it has met.
Trial = Callable[[object, frozenset[str]], tuple[bool, set[str]]]

_PLAIN = (str, bytes, int, float, type(None))  # no program can tell one of these from its copy
_MOST_SEARCHED = 100_000


def left_to_ranks(
    call: object, made_there: frozenset[str], trial: Trial
) -> tuple[frozenset[str], dict[str, object]]:
    """Gives the names that no function is to bring, and the values to lay over the rank's own globals.

    Those are what the rank's own objects read or hold. A copy must not take the place of one that is held.
    """
    namespace = main_namespace()
    names_of: dict[int, set[str]] = {}
    for name in made_there:
        if not isinstance(namespace[name], _PLAIN):
            names_of.setdefault(id(namespace[name]), set()).add(name)
    stuck, held, read, judged = set[str](), set[str](), set[str](), set[str]()
    _, met = trial(call, made_there)
    while met - judged:
        judged.add(name := min(met - judged))
        value = namespace[name]
        aliases = names_of.get(id(value), {name})
        travels, more = trial(value, made_there - aliases)
        met |= more
        if travels:
            continue
        stuck |= aliases
        for part in _parts(value):
            if not issubclass(type(part), type | FunctionType):
                held |= names_of.get(id(part), set())
            elif type(part) is FunctionType and part.__globals__ is namespace:
                read |= globals_read(part.__code__) & namespace.keys()
        met |= read | held
    return frozenset(stuck | held), {name: namespace[name] for name in sorted((read | held) - stuck)}


def _parts(whole: object) -> Iterator[object]:
    """Yields what an object holds, nearest first, without entering modules or a library's classes."""
    parts, seen = [whole], {id(whole)}
    for part in parts:
        yield part
        is_foreign = issubclass(type(part), type) and part.__module__ != "__main__"
        if is_foreign or issubclass(type(part), ModuleType | FrameType) or len(parts) > _MOST_SEARCHED:
            continue
        if type(part) is FunctionType:
            seen |= {id(part.__globals__), id(vars(builtins))}
        for inner in gc.get_referents(part):
            if id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)
