"""Compiles a script without the parts that only run when `__name__` is "__main__".

multiprocessing gives the module another name for that. Here only comparisons see that name, so that the
script's classes and loggers are called in a rank what they are called in the caller.
"""

import ast
import dis
import warnings
from collections.abc import Iterator
from types import CodeType

_OTHER_NAME = "__mp_main__"


def without_guards(source: bytes, file: str, line: int | None, *, whole: bool) -> CodeType | None:
    """Gives None for a line that is in no such part. Unless `whole`, it ends with that line's statement."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them at the start
        tree, remover = ast.parse(source, file), _GuardRemover()
        tree.body = [statement for statement in tree.body if whole or statement.lineno <= (line or 0)]
        remover.visit(tree)
        if line and not any(part.lineno <= line <= (part.end_lineno or 0) for part in remover.removed):
            return None
        return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def globals_made(module: CodeType) -> set[str]:
    """Names those that the module's top level, or a function of it, assigns."""
    return _names(module, "STORE_NAME") | {
        it for code in nested_code(module) for it in _names(code, "STORE_GLOBAL")
    }


def globals_read(function: CodeType) -> set[str]:
    return {name for code in nested_code(function) for name in _names(code, "LOAD_GLOBAL")}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _names(code: CodeType, operation: str) -> set[str]:
    if dis.opmap[operation] not in code.co_code[::2]:  # most have none, and dis is slow
        return set()
    return {step.argval for step in dis.get_instructions(code) if step.opname == operation}


class _GuardRemover(ast.NodeTransformer):
    def __init__(self) -> None:
        self.removed: list[ast.stmt] = []

    def visit_If(self, node: ast.If) -> ast.AST:
        if (is_taken := _outcome(node.test)) is not None:
            dead = node.orelse if is_taken else node.body
            self.removed += dead
            dead[:] = [ast.Pass()]
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.left, *node.comparators = (
            ast.Constant(_OTHER_NAME) if _is_the_name(side) else side
            for side in (node.left, *node.comparators)
        )
        return self.generic_visit(node)


def _outcome(test: ast.expr) -> bool | None:
    """Gives a test's value in a rank, if `__name__` alone settles that."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) and False in map(_outcome, test.values):
        return False
    names = [node for node in ast.walk(test) if isinstance(node, ast.Name)]
    if not (isinstance(test, ast.Compare) and names and all(map(_is_the_name, names))):
        return None
    return bool(eval(compile(ast.Expression(test), "", "eval"), {"__name__": _OTHER_NAME}))


def _is_the_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "__name__"
