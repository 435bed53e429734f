"""Chooses the globals that cloudpickle sends with a function, and the namespace that they arrive in.

cloudpickle looks for LOAD_GLOBAL, but a class body reads with LOAD_NAME. So a rank would lack `torch` for
a local class's `@torch.no_grad()` or `x: torch.Tensor`. It also sends globals that a rank has of its own, and
gives them a new namespace. There is no hook for any of that, so this relies on the private form of a reduced
function: its second argument is the namespace, and its state is a pair, whose second part has `__globals__`.
"""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from rankrun._launcher.guards import nested_code

APPLIES_TO = "cloudpickle 2.1 to 3.1"


def globals_in(reduced: tuple[Any, ...]) -> dict[str, object]:
    """Gives those that will be sent with a function that `reducer_override` has reduced, for editing."""
    sent: dict[str, object] = reduced[2][1]["__globals__"]
    return sent


def add_class_globals(function: FunctionType, reduced: tuple[Any, ...]) -> None:
    names = set(_read_by_class_bodies(function.__code__)) & function.__globals__.keys()
    globals_in(reduced).update({name: function.__globals__[name] for name in names})


def in_namespace(reduced: tuple[Any, ...], namespace: object) -> tuple[Any, ...]:
    """Has the function arrive in the dict that `namespace` is unpickled as."""
    make, (code, _, *arguments), *rest = reduced
    return make, (code, namespace, *arguments), *rest


def _read_by_class_bodies(function: CodeType) -> Iterator[str]:
    for code in nested_code(function):
        own = set()
        is_class_body = "__qualname__" in code.co_names
        for step in dis.get_instructions(code) if is_class_body else ():
            if step.opname == "STORE_NAME":
                own.add(step.argval)
            elif step.opname == "LOAD_NAME" and step.argval not in own and not step.argval.startswith("__"):
                yield step.argval
