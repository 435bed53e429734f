"""Finds, in a node's source files, the loops and the branches that a call lies in.

They only choose the words for a mismatch that has been seen, and never decide that there is one.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterator

from rankrun._base.text import shorten
from rankrun._model import stacks
from rankrun._model.frame import Frame
from rankrun._observers.diagnosis.messages import CodeBlock, Numbers

_ABOUT_THE_RANK = re.compile(r"rank|main_process|master|global_zero|process_zero|primary|chief", re.I)
_IS_ZERO = re.compile(r"(^|\(|and |or )[\w.]+ == 0\b")  # not a remainder, as in `step % 10 == 0`
_IS_DISTRIBUTED = re.compile(r"[\w.]+ ([!=]= -1|> -1|>= 0|is (not )?None)")  # the same on all ranks
_LONGEST_CONDITION = 80
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def around(frames: list[Frame], numbers: list[Numbers]) -> list[CodeBlock]:
    """Returns them outermost first. torch's own are left out: a user can do nothing about those."""
    found: list[CodeBlock] = []
    for file, line, *_ in frames:
        if stacks.installed_part(file).startswith("torch/"):
            continue
        source = "".join(linecache.getlines(file))
        blocks = _in_file(file, source, line)
        # The rank may have run on since the call. Its counts hold while it is in the same loops.
        near = (
            one
            for one in numbers
            if one.file == file and _loops(_in_file(file, source, one.line)) == _loops(blocks)
        )
        values = next((one.values for one in near), {})
        found += [block._replace(round=values.get(variable)) for block, variable in blocks]
    return found


def _loops(blocks: list[tuple[CodeBlock, str]]) -> list[int]:
    return [block.line for block, _ in blocks if not block.condition]


@functools.lru_cache(256)
def _in_file(file: str, source: str, line: int) -> list[tuple[CodeBlock, str]]:
    """Gives each with the name of its first variable, if it is a `for`."""
    tree, blocks = _parse(source), list[tuple[CodeBlock, str]]()
    for node, before in _path_to(tree, line):
        for guard in before:  # `if rank != 0: return` puts all that follows under its `else`
            if isinstance(guard.body[-1], ast.Return | ast.Continue) and _tests(guard.test, tree) == "rank":
                blocks.append((CodeBlock(file, guard.lineno, _words(guard.test), True, "rank"), ""))
        if isinstance(node, _FUNCTIONS):
            blocks.clear()  # those around its definition are not running
        elif isinstance(node, ast.For | ast.While):
            targets = ast.walk(node.target) if isinstance(node, ast.For) else ()
            variable = next((one.id for one in targets if isinstance(one, ast.Name) and one.id != "_"), "")
            blocks.append((CodeBlock(file, node.lineno), variable))
        elif isinstance(node, ast.If) and line >= node.body[0].lineno:
            otherwise = bool(node.orelse) and line >= node.orelse[0].lineno
            blocks.append(
                (CodeBlock(file, node.lineno, _words(node.test), otherwise, _tests(node.test, tree)), "")
            )
    return blocks


@functools.lru_cache(32)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # edited since, or for another version of Python
        return ast.Module([], [])


def _path_to(node: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.If]]]:
    """Yields each node that holds the line, outermost first, with the `if`s before it in its block."""
    for _, field in ast.iter_fields(node):
        children = field if isinstance(field, list) else [field]
        for index, child in enumerate(children):
            if getattr(child, "lineno", 0) <= line <= (getattr(child, "end_lineno", None) or 0):
                yield child, [one for one in children[:index] if isinstance(one, ast.If)]
                yield from _path_to(child, line)
                return


def _words(test: ast.expr) -> str:
    return shorten(ast.unparse(test), _LONGEST_CONDITION)


def _tests(test: ast.expr, tree: ast.Module) -> str:
    """Also looks at what its variables were set to, as in `first = rank == 0`."""
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    values = (
        value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign)
        for target, value in _pairs(node)
        if isinstance(target, ast.Name) and target.id in names and isinstance(value, ast.Compare)
    )
    words = _IS_DISTRIBUTED.sub("", " ".join(map(ast.unparse, (test, *values))))
    return "rank" if _ABOUT_THE_RANK.search(words) else "zero" if _IS_ZERO.search(words) else ""


def _pairs(assignment: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = assignment.targets[0], assignment.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]
