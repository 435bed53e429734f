"""The kinds of value that an option can take, such as a count or a path.

A value may come from a command line, as a word, or from Python, as anything at all. A kind says how to
read the first, and holds the one check that both then pass through.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds, is_whole
from rankrun._model.plan import MAX_RANKS

_COUNTED_BY_NODE = ("gpu", "xpu", "cpu", "auto")


class Kind(NamedTuple):
    # Takes the flag's name and a value. Returns the value in its plain form, or raises UsageError.
    check: Callable[[str, Any], object] = lambda flag, value: value
    read: Callable[[str], object] = str  # turns the flag's word into a value
    repeats: bool = False  # the flag may be given again, and its words make a list
    negatable: bool = False  # the flag has a twin, --no-NAME, that gives False


def count(lowest: int, otherwise: str = "") -> Kind:
    def check(flag: str, value: object) -> object:
        if value is not None and not (is_whole(value) and lowest <= value <= MAX_RANKS):
            raise UsageError(
                f"{flag} must be a whole number from {lowest} to {MAX_RANKS:,}{otherwise}, not {value!r}."
            )
        return value

    return Kind(check, int)


def seconds(*, zero: bool = False) -> Kind:
    def check(flag: str, value: object) -> object:
        if value is not None and not is_seconds(value, zero=zero):
            least = "0 or more" if zero else "above 0"
            raise UsageError(f"{flag} must be a number of seconds, {least}, not {value!r}.")
        return value

    return Kind(check, float)


def one_of(*choices: str | None) -> Kind:
    def check(flag: str, value: object) -> object:
        if value not in choices:
            import difflib

            names = list(filter(None, choices))
            near = "".join(
                f" Did you mean {name}?" for name in difflib.get_close_matches(str(value), names, 1)
            )
            raise UsageError(f"{flag} must be one of {', '.join(names)}, not {value!r}.{near}")
        return value

    return Kind(check)


def _ranks_per_node(flag: str, value: object) -> object:
    return value if value in _COUNTED_BY_NODE else count(1, ", or gpu, xpu, cpu or auto").check(flag, value)


def _port(flag: str, value: int | None) -> int | None:
    count(0).check(flag, value)
    if (value or 0) > 65535:
        raise UsageError(f"{flag} must be at most 65535, not {value}.")
    return value


def _modules(flag: str, given: Sequence[str]) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    names = tuple(name.strip() for text in texts for name in str(text).split(",") if name.strip())
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"{flag} takes module names such as torch,torch._dynamo, not {name!r}.")
    return names


def _paths(flag: str, given: Any) -> tuple[str, ...]:
    paths = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(path, str | os.PathLike) and path and "\0" not in str(path) for path in paths):
        raise UsageError(f"{flag} takes the paths of files or folders, not {given!r}.")
    return tuple(map(os.fsdecode, paths))


def _variables(flag: str, given: Mapping[str, object] | None) -> dict[str, str]:
    if given and not isinstance(given, Mapping):
        raise UsageError(f"env must map names to values, and is a {type(given).__name__}.")
    variables = {}
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise UsageError(f"{name!r} cannot name a variable. Write {flag} NAME=VALUE.")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise UsageError(f"the value of the variable {name} must be text with no null character.")
        variables[name] = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    return variables


TEXT = Kind()  # where it has a grammar, such as that of --hosts, the plan checks that as it reads it
SWITCH = Kind()
ON_OR_OFF = Kind(negatable=True)
PATH = Kind(lambda flag, value: None if value is None else os.fsdecode(value))
PATHS = Kind(_paths, repeats=True)
PORT = Kind(_port, int)
RANKS_PER_NODE = Kind(_ranks_per_node, lambda word: int(word) if word.lstrip("+-").isdecimal() else word)
MODULES = Kind(_modules, repeats=True)
VARIABLES = Kind(_variables, repeats=True)
