"""Runs the top level of the caller's script in a rank, as multiprocessing does in a process that it spawns.

That gives a function what no pickle can carry: locks, open files, the set-up of logging. Only a script that
calls from behind its `__main__` guard is sent, by _launcher/script.py.
"""

import functools
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple

from rankrun._shipping import relocation

_HEADER = 4  # bytes, with the length of the script's pickle


class Script(NamedTuple):
    file: str
    module: str  # its name, if it was run with -m
    argv: list[str]
    code: bytes  # marshalled, and without what the guard holds
    lacks: frozenset[str]  # the globals that only the guarded part makes

    def shared_names(self) -> frozenset[str]:
        """Names the globals of this process that any other which runs the script has too."""
        return frozenset(main_namespace()) - self.lacks

    def name_of(self, item: object) -> str | None:
        """Gives the name of a function or class that is made wherever this script is run."""
        name = getattr(item, "__qualname__", "")
        if (
            getattr(item, "__module__", None) not in ("__main__", "__mp_main__")
            or name.partition(".")[0] in self.lacks
        ):
            return None
        try:
            return name if definition(name) is item else None
        except AttributeError:
            return None


current: Script | None = None  # the one that this process has run, or is running
is_running = False


def name_of(item: object) -> str | None:
    """Gives the name under which the caller, and this rank's workers, have a definition too."""
    return current.name_of(item) if current else None


# Pickles name these three.


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def definition(name: str, *unpickled_for_their_globals: object) -> Any:
    """Looks a qualified name up in __main__."""
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def own_class(name: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """Gives the class that the top level has made, or else a new one. The caller's attributes follow."""
    with suppress(AttributeError):
        if isinstance(found := definition(name), type) and found.__module__ == "__main__":
            return found
    return make(*arguments)


def lay_over(values: Mapping[str, Any]) -> None:
    """Gives globals the caller's values: in place where that can be done, since others may hold them."""
    namespace = main_namespace()
    for name, value in values.items():
        own: Any = namespace.get(name)
        if own is value or type(own) is type(value) is object:
            continue
        if type(own) is not type(value) or (callable(value) and hasattr(value, "__qualname__")):
            namespace[name] = value
        elif isinstance(value, dict | set):
            own.clear()
            own.update(value)
        elif isinstance(value, list):
            own[:] = value
        elif getattr(value, "__dict__", None) and _has_plain_pickle(type(value)):
            vars(own).update(vars(value))
        else:
            namespace[name] = value


def _has_plain_pickle(kind: Any) -> bool:
    """Whether its __dict__ is all that an instance has."""
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def header(script: Script | None) -> bytes:
    """Gives what goes before the pickle of a call."""
    data = pickle.dumps(script) if script else b""
    return len(data).to_bytes(_HEADER, "little") + data


def run(payload: bytes) -> int:
    """Runs the script in the payload's header, once in each process. Returns where the header ends."""
    global current, is_running
    end = _HEADER + int.from_bytes(payload[:_HEADER], "little")
    if end > _HEADER and current is None:
        current, is_running = pickle.loads(relocation.of_this_rank().in_pickle(payload[_HEADER:end])), True
        try:
            _execute(current)
        finally:
            is_running = False
    return end


def _execute(script: Script) -> None:
    namespace, loader = main_namespace(), SourceFileLoader("__main__", script.file)
    spec = ModuleSpec(script.module, loader, origin=script.file) if script.module else None
    namespace.update(__file__=script.file, __loader__=loader, __spec__=spec, __package__=spec and spec.parent)
    sys.argv[:] = script.argv
    try:
        if spec and spec.parent:
            import_module(spec.parent)
        exec(marshal.loads(script.code), namespace)
    except Exception as error:
        raise RuntimeError(
            f"the top level of {os.path.basename(script.file)} failed when a rank ran it "
            f"({type(error).__name__}: {error}). Put what only the caller can do below its __main__ guard."
        ) from error
    if not os.path.exists(script.file):  # on this node, where the rank's own workers would look for it
        namespace.update(__file__=None, __spec__=None)
