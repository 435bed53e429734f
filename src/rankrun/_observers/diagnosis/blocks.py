"""Finds, in a node's source files, the loops and the branches on the rank that a call lies in.

They only choose the words for a mismatch that has been seen, and never decide that there is one.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterator

from rankrun._model import stacks
from rankrun._model.frame import Frame
from rankrun._observers.diagnosis.messages import CodeBlock

_ABOUT_THE_RANK = re.compile(r"rank|main_process|master|global_zero|process_zero|primary|chief", re.I)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def around(frames: list[Frame]) -> list[CodeBlock]:
    """Returns them outermost first. torch's own are left out: a user can do nothing about those."""
    found: list[CodeBlock] = []
    for file, line, *_ in frames:
        if not stacks.installed_part(file).startswith("torch/"):
            found += _in_file(file, "".join(linecache.getlines(file)), line)
    return found


@functools.lru_cache(256)
def _in_file(file: str, source: str, line: int) -> list[CodeBlock]:
    tree, blocks = _parse(source), list[CodeBlock]()
    for node in _path_to(tree, line):
        if isinstance(node, _FUNCTIONS):
            blocks.clear()  # those around its definition are not running
        elif isinstance(node, ast.For | ast.While):
            blocks.append(CodeBlock(file, node.lineno))
        elif isinstance(node, ast.If) and line >= node.body[0].lineno and _is_about_the_rank(node.test, tree):
            otherwise = bool(node.orelse) and line >= node.orelse[0].lineno
            blocks.append(CodeBlock(file, node.lineno, ast.unparse(node.test), otherwise))
    return blocks


@functools.lru_cache(32)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # edited since, or for another version of Python
        return ast.Module([], [])


def _path_to(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", 0) <= line <= (getattr(child, "end_lineno", None) or 0):
            yield child
            yield from _path_to(child, line)
            return


def _is_about_the_rank(test: ast.expr, tree: ast.Module) -> bool:
    """Also looks at what its variables were set to, as in `first = rank == 0`."""
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    values = (
        value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
        for target, value in _pairs(node)
        if isinstance(target, ast.Name) and target.id in names and isinstance(value, ast.Compare)
    )
    return any(_ABOUT_THE_RANK.search(ast.unparse(one)) for one in (test, *values))


def _pairs(assignment: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = assignment.targets[0], assignment.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]
