"""Makes cloudpickle send the globals that only the body of a function's local class reads.

cloudpickle looks for LOAD_GLOBAL, but a class body reads with LOAD_NAME. So a rank would lack `torch` for
a local class's `@torch.no_grad()` or `x: torch.Tensor`. There is no hook for adding a global, so this
relies on the private form of a reduced function: its state is a pair, whose second part has `__globals__`.
"""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

APPLIES_TO = "cloudpickle 2.1 to 3.1"


def add_class_globals(function: FunctionType, reduced: tuple[Any, ...]) -> None:
    """Adds them to what cloudpickle's `reducer_override` has made of the function."""
    if names := set(_read_by_class_bodies(function.__code__)) & function.__globals__.keys():
        _, slots = reduced[2]
        slots["__globals__"].update({name: function.__globals__[name] for name in names})


def _read_by_class_bodies(function: CodeType) -> Iterator[str]:
    for code in _nested_code(function):
        own = set()
        is_class_body = "__qualname__" in code.co_names
        for step in dis.get_instructions(code) if is_class_body else ():
            if step.opname == "STORE_NAME":
                own.add(step.argval)
            elif step.opname == "LOAD_NAME" and step.argval not in own and not step.argval.startswith("__"):
                yield step.argval


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
