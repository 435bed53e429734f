"""Tells whether a test that a rank collected is the one that the caller means.

Each process collects for itself, and a rank that ran another test than its peers would hang or pass wrongly.
"""

import enum
import os
import zlib
from collections.abc import Callable

import pytest

from rankrun._testing.protocol import CollectionDiffers, ItemKey
from rankrun._testing.pytest.shims import running

_DEEPEST = 8
_LONGEST = 200
_MOST_NAMED = 5


def name_of(item: pytest.Item) -> str:
    """Names a test within its file. Node ids will not do: plugins such as pytest-xdist rewrite them."""
    names = []
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.File):
            break
        names.append(node.name)
    return "::".join(reversed(names))


def key_of(item: pytest.Item) -> ItemKey:
    return [str(item.path), name_of(item)]


def parameters_of(item: pytest.Item, respell: Callable[[str], str] = str) -> str:
    """Sums up a test's parameters. Ids such as case0 hide the values, which a set's order can shuffle."""
    parameters = running.parameters(item)
    text = ", ".join(f"{name}={_plain(value, 0)}" for name, value in sorted(parameters.items()))
    text = respell(text)  # a rank may have the project at another path
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... #{zlib.crc32(ascii(text).encode()):x}"


def explain(item: pytest.Item, found: CollectionDiffers) -> str:
    """Words the difference between this process's collection and a rank's."""
    start = f"rankrun: rank {found.rank} and pytest collected different tests, so this one did not run."
    if found.parameters is not None:
        details = f"  its parameters here: {parameters_of(item)}\n  on the rank:         {found.parameters}"
    else:
        here = [name_of(other) for other in item.session.items if other.path == item.path]
        details = "\n".join([_difference(here, found.names), *found.errors])
    cure = "Collection must not depend on chance, the time, the process, the rank or the order of a set."
    return f"{start}\n{details}\n{cure}"


def _difference(here: list[str], there: list[str]) -> str:
    lines = []
    for where, names, others in (("by pytest", here, set(there)), ("on the ranks", there, set(here))):
        if only := [name for name in names if name not in others]:
            more = f" and {len(only) - _MOST_NAMED} more" if len(only) > _MOST_NAMED else ""
            lines.append(f"  collected only {where}: {', '.join(only[:_MOST_NAMED])}{more}")
    return "\n".join(lines)


def _plain(value: object, depth: int) -> str:
    """Gives the same text in every process. Of an object that is not plain data, only the type counts."""
    if value is None or type(value) in (bool, float, str, bytes) or isinstance(value, enum.Enum):
        return str(value) if isinstance(value, enum.Enum) else repr(value)
    if type(value) is int:
        return repr(value) if value.bit_length() < 1000 else hex(value)
    if isinstance(value, os.PathLike) and type(value).__module__.startswith("pathlib"):
        return repr(os.fspath(value))
    if depth < _DEEPEST and isinstance(value, list | tuple):
        return f"[{', '.join(_plain(part, depth + 1) for part in value)}]"
    if depth < _DEEPEST and isinstance(value, set | frozenset | dict):
        parts = value.items() if isinstance(value, dict) else value
        return f"{{{', '.join(sorted(_plain(part, depth + 1) for part in parts))}}}"
    named = value if isinstance(value, type | type(_plain)) else type(value)
    return f"<{named.__qualname__}>"
