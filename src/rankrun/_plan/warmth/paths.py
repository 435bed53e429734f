"""Works out the folders that programs put on sys.path, which they mostly derive from __file__."""

import ast
import os
from collections.abc import Callable

from rankrun._plan.warmth.scopes import Scope, constant_texts

_FUNCTIONS: dict[str, Callable[..., str]] = {
    "os.path.dirname": os.path.dirname,
    "os.path.normpath": os.path.normpath,
    **dict.fromkeys(("os.path.join", "pathlib.Path", "builtins.str", "os.fspath"), os.path.join),
}
_ABSOLUTE: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("os.path.abspath", "absolute", "os.getcwd", "pathlib.Path.cwd"), os.path.normpath),
    **dict.fromkeys(("os.path.realpath", "resolve"), os.path.realpath),
}


def evaluate(node: ast.AST, scope: Scope, cwd: str) -> str | None:
    """The string or path that an expression always gives, if that is plain to see."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name("__file__"):
            return scope.source.file
        case ast.Name(name):
            texts = constant_texts(scope.look_up(name))
            return texts[0] if len(texts) == 1 else None
        case ast.Attribute(path, "parent"):
            return _apply(os.path.dirname, [path], scope, cwd)
        case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(level))):
            return _apply(lambda text: text.rsplit("/", level + 1)[0], [path], scope, cwd)
        case ast.BinOp(left, ast.Div() | ast.Add() as operator, right):
            return _apply(
                os.path.join if isinstance(operator, ast.Div) else str.__add__, [left, right], scope, cwd
            )
        case ast.Call(ast.Attribute(path, "absolute" | "resolve" as name), [], []):
            return _apply(lambda text: _ABSOLUTE[name](os.path.join(cwd, text)), [path], scope, cwd)
        case ast.Call(function, arguments, []):
            name = _dotted(function, scope)
            if name in _ABSOLUTE:
                return _apply(
                    lambda *texts: _ABSOLUTE[name](os.path.join(cwd, *texts)), arguments, scope, cwd
                )
            return _apply(_FUNCTIONS[name], arguments, scope, cwd) if name in _FUNCTIONS else None
    return ".." if _dotted(node, scope) in ("os.pardir", "os.path.pardir") else None


def _apply(function: Callable[..., str], nodes: list[ast.expr], scope: Scope, cwd: str) -> str | None:
    texts = [evaluate(node, scope, cwd) for node in nodes]
    try:
        return None if None in texts else function(*texts)
    except (TypeError, ValueError):
        return None


def _dotted(node: ast.AST, scope: Scope) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value, scope)}.{node.attr}"
    values = scope.look_up(node.id) if isinstance(node, ast.Name) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else ""
