"""What the names in a program may stand for."""

import ast
from typing import NamedTuple, TypeAlias


class Source(NamedTuple):
    """A module whose code is being read."""

    name: str
    package: str
    file: str
    own: bool  # the program's, and not an installed library's


class Scope:
    """A name keeps every value that it was ever given, whichever branch gave it."""

    def __init__(self, source: Source, parent: "Scope | None" = None, *, is_class: bool = False) -> None:
        self.source = source
        self.parent = parent
        self.is_class = is_class
        self.names: dict[str, list[Value]] = {}
        self.missed: set[str] = set()  # asked for by a function that may run after they are defined
        self.bases: list[Value] = []

    @property
    def module(self) -> "Scope":
        return self.parent.module if self.parent else self

    def look_up(self, name: str) -> "list[Value]":
        if name in self.names:
            return self.names[name]
        self.missed.add(name)
        return self.parent.look_up(name) if self.parent else [f"builtins.{name}"]

    def definitions(self) -> "list[Value]":
        values = [value for values in self.names.values() for value in values]
        return [v for v in values if isinstance(v, Function) or (isinstance(v, Scope) and v.is_class)]


class Function(NamedTuple):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope

    @property
    def runs_when_called(self) -> bool:
        """Unlike a generator or a coroutine."""
        return not any(
            isinstance(node, ast.Yield | ast.YieldFrom | ast.AsyncFunctionDef) for node in ast.walk(self.node)
        )


# Text is the dotted name of something in a known library. A scope is a module or a class that was
# read. None is anything else, which is harmless: all that it could be was noted where it was made.
Value: TypeAlias = str | Scope | Function | ast.Constant | None


def constant_texts(values: list[Value]) -> list[str | None]:
    """With None for each value that is not a known string."""
    return [v.value if isinstance(v, ast.Constant) and isinstance(v.value, str) else None for v in values]
