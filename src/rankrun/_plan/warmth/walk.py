"""Reads a program in the order in which it would run, and tells an Outlook what it does.

A function that is called by name is read at the call. One that is only mentioned (passed on, stored, or a
method of a class that is mentioned) may run at any time from then on, so it is read at once, as uncertain:
its changes count from that point, and its imports only if nothing ever changes.
"""

import ast
import os
from collections.abc import Callable, Iterable, Sequence

from rankrun._plan.warmth import effects, paths
from rankrun._plan.warmth.finding import SourceFinder
from rankrun._plan.warmth.modules import Modules
from rankrun._plan.warmth.outlook import Outlook
from rankrun._plan.warmth.scopes import Function, Scope, Value, constant_texts

# These only look at what they are given.
_LOOKING = (ast.Compare, ast.BinOp, ast.FormattedValue, ast.Starred, ast.UnaryOp, ast.comprehension)
# Their parts run once each, in order.
_STRAIGHT = (ast.Expr, ast.With, ast.withitem, ast.Tuple, ast.List, ast.Return, ast.keyword, ast.Starred)
_CHANGE_ARGUMENTS = ("setattr", "setitem", "delitem", "ior", "partial", "vars", "getattr", "attrgetter")
_REACH_GLOBALS = ("builtins.globals", "builtins.locals", "builtins.eval")


class _Settled(Exception):
    pass


class Walk:
    def __init__(self, finder: SourceFinder, *, glance: bool) -> None:
        self._finder, self.outlook = finder, Outlook(finder)
        self.modules = Modules(finder, self.outlook, self._run_module, glance=glance)
        self._certain = True
        self._returned = False  # the function in hand may have ended by now
        self._seen: dict[object, bool] = {}  # whether it was read as certain
        self._registered: list[Value] = []

    @classmethod
    def through(cls, finder: SourceFinder, start: Callable[["Walk"], object]) -> "Walk":
        """Large libraries are read only if a glance finds something to preload."""
        for glance in (True, False):
            walk = cls(finder, glance=glance)
            try:
                start(walk)
                while walk._registered:
                    walk.mention([walk._registered.pop()])
            except _Settled:
                pass
            except RecursionError:
                walk.outlook.changes("is nested too deeply to read", unknown=True)
            if not walk.modules.skipped or not walk.outlook.steps():
                break
        return walk

    def import_(self, module: str, name: str = "", *, own: bool = True, certain: bool = True) -> list[Value]:
        """The module, or the name from it."""
        certain = certain and self._certain
        if self.modules.is_known(module):
            if certain or own:  # libraries have optional ways to work with torch, which few programs use
                self.outlook.imports(module, name, certain=certain)
            return [f"{module}.{name}" if name else module]
        outer, self._certain = self._certain, certain
        found = self.modules.load(module)
        if name and isinstance(found, Scope) and self.modules.exists(f"{module}.{name}"):
            self.modules.load(f"{module}.{name}")
        self._certain = outer
        return self._attribute([found], name) if name else [found]

    def mention(self, values: Iterable[Value]) -> None:
        for value in list(values):
            if isinstance(value, Function):
                self._run_function(value, certain=False)
            elif isinstance(value, Scope) and self._is_new(value, certain=False):
                self.mention(value.definitions() + value.bases)

    def _is_new(self, key: object, *, certain: bool) -> bool:
        if key in self._seen and (self._seen[key] or not certain):
            return False
        self._seen[key] = certain
        return True

    def _run_module(self, tree: ast.Module, scope: Scope) -> None:
        if self._is_new(tree, certain=self._certain):
            self._block(tree.body, scope)

    def _run_function(self, function: Function, *, certain: bool) -> None:
        node = function.node
        if not self._is_new(node, certain=certain):
            return
        scope = Scope(function.scope.source, function.scope)
        scope.names = {arg.arg: [None] for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg)}
        outer = self._certain, self._returned
        self._certain, self._returned = certain, False
        self._block(node.body if isinstance(node.body, list) else [node.body], scope)
        self._certain, self._returned = outer

    def _block(self, nodes: Sequence[ast.AST], scope: Scope, *, certain: bool = True) -> None:
        outer = self._certain
        for node in nodes:
            self._certain = outer and certain and not self._returned
            self._visit(node, scope)
            if self.outlook.settled:
                raise _Settled
        self._certain = outer

    def _visit(self, node: ast.AST, scope: Scope, *, looking: bool = False) -> None:
        self._use(self._values(node, scope), node, scope, looking=looking)

    def _use(self, values: list[Value], node: ast.AST, scope: Scope, *, looking: bool = False) -> None:
        for value in values:
            if isinstance(value, str):
                where = _where(node, scope)
                effects.use(self.outlook, value, where, own=scope.source.own)
                if not looking:
                    effects.hand_over(self.outlook, value, where)
                if value in _REACH_GLOBALS and scope.source.own:
                    self.mention([scope.module])
        self.mention(values)

    def _values(self, node: ast.AST, scope: Scope) -> list[Value]:
        """Read a statement or an expression, and return what the latter may stand for."""
        if reader := getattr(self, f"_read_{type(node).__name__}", None):
            return reader(node, scope) or [None]
        outer = self._certain
        self._certain = outer and isinstance(node, _STRAIGHT)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._block([child], scope)
            elif child._fields:
                self._visit(child, scope, looking=isinstance(node, _LOOKING))
        self._certain = outer
        self._returned |= isinstance(node, ast.Return)
        return [None]

    def _bind(self, name: str, values: list[Value], scope: Scope) -> None:
        known = scope.names.setdefault(name, [])
        known += [value for value in values if value not in known]
        if name in scope.missed:
            self.mention(values)

    def _attribute(self, owners: list[Value], name: str) -> list[Value]:
        values: list[Value] = []
        for owner in owners:
            if isinstance(owner, str):
                values.append(f"{owner}.{name}")
            elif isinstance(owner, Scope) and not owner.is_class:
                values += owner.names.get(name) or [None, *owner.names.get("__getattr__", ())]
            else:
                self.mention([owner])
                values.append("os.environ" if name == "environ" else None)
        return values

    def _set_variables(self, key: ast.AST | None, node: ast.AST, scope: Scope) -> None:
        for name in constant_texts(self._values(key, scope)) if key else [None]:
            self.outlook.sets(name, _where(node, scope))

    def _extends_path(self, function: str, node: ast.Call, scope: Scope) -> bool:
        """With a folder that can be named, and that changes nothing for the libraries."""
        if function not in ("sys.path.append", "sys.path.insert") or not node.args:
            return False
        folder = paths.evaluate(node.args[-1], scope, self._finder.cwd)
        if folder and len(node.args) == 1 and not os.path.exists(os.path.join(self._finder.cwd, folder)):
            self.outlook.knows_path = False  # it may yet be made, but comes last and so can hide nothing
            return self._finder.same_python
        return folder is not None and self._finder.add_folder(folder, first=len(node.args) == 2)

    # Expressions

    def _read_Constant(self, node: ast.Constant, scope: Scope) -> list[Value]:
        return [node] if isinstance(node.value, str) else [None]

    def _read_Name(self, node: ast.Name, scope: Scope) -> list[Value]:
        if isinstance(node.ctx, ast.Load):
            return scope.look_up(node.id)
        self._bind(node.id, [None], scope)
        return [None]

    def _read_Attribute(self, node: ast.Attribute, scope: Scope) -> list[Value]:
        values = self._attribute(self._values(node.value, scope), node.attr)
        if isinstance(node.ctx, ast.Load):
            return values
        for value in values:
            if isinstance(value, str):
                effects.assign(self.outlook, value, _where(node, scope))
        return [None]

    def _read_Subscript(self, node: ast.Subscript, scope: Scope) -> None:
        for owner in self._values(node.value, scope):
            if isinstance(node.ctx, ast.Load) or not isinstance(owner, str):
                self._use([owner], node, scope, looking=True)
            elif owner == "os.environ":
                self._set_variables(node.slice, node, scope)
            else:
                effects.alter(self.outlook, owner, _where(node, scope))
        self._visit(node.slice, scope)

    def _read_Dict(self, node: ast.Dict, scope: Scope) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._block([key] if key else [], scope)
            self._visit(value, scope, looking=key is None)

    def _read_Lambda(self, node: ast.Lambda, scope: Scope) -> list[Value]:
        return [Function(node, scope)]

    def _read_Call(self, node: ast.Call, scope: Scope) -> list[Value]:
        callees = self._values(node.func, scope)
        known = callees[0] if len(callees) == 1 and isinstance(callees[0], str) else ""
        first, second = (*node.args, None, None)[:2]
        if known in ("builtins.getattr", "builtins.hasattr") and first and (name := _text(second)):
            found = self._attribute(self._values(first, scope), name)
            self._block(node.args[2:], scope)
            return [*found, None] if known == "builtins.getattr" else [None]
        if known in effects.IMPORTERS and (name := _text(first)) and not name.startswith("."):
            found = self.import_(name, own=scope.source.own)
            return found if known == "importlib.import_module" else self.import_(name.partition(".")[0])
        looking = bool(known) and not known.endswith(_CHANGE_ARGUMENTS)
        for argument in node.args:
            self._visit(argument, scope, looking=looking)
        for keyword in node.keywords:
            self._visit(keyword.value, scope, looking=looking or keyword.arg is None)
        if scope.source.own and effects.installs(known, node):
            self.outlook.changes(f"installs packages {_where(node, scope)}")
        if known in effects.SETTERS:
            self._set_variables(first, node, scope)
        elif known == "os.environ.update":
            for key in first.keys if isinstance(first, ast.Dict) else [None] * len(node.args):
                self._set_variables(key, node, scope)
            for keyword in node.keywords:
                self.outlook.sets(keyword.arg, _where(node, scope))
        elif not self._extends_path(known, node, scope):
            callee = callees[0] if len(callees) == 1 and self._certain else None
            if isinstance(callee, Function) and not self._seen.get(callee.node) and callee.runs_when_called:
                self._run_function(callee, certain=True)
            self._use(callees, node, scope)
        return [None]

    # Statements

    def _read_Import(self, node: ast.Import, scope: Scope) -> None:
        for alias in node.names:
            values = self.import_(alias.name, own=scope.source.own)
            if not alias.asname:
                values = self.import_(alias.name.partition(".")[0], own=scope.source.own)
            self._bind(alias.asname or alias.name.partition(".")[0], values, scope)

    def _read_ImportFrom(self, node: ast.ImportFrom, scope: Scope) -> None:
        base = scope.source.package.rsplit(".", node.level - 1)[0] if node.level else ""
        module = ".".join(filter(None, (base, node.module)))
        for alias in node.names if module else ():
            if alias.name != "*":
                values = self.import_(module, alias.name, own=scope.source.own)
                self._bind(alias.asname or alias.name, values, scope)
            elif isinstance(found := self.import_(module, own=scope.source.own)[0], Scope):
                for name, values in list(found.names.items()):
                    self._bind(name, values, scope)
            elif module in ("os", "sys", "dotenv"):
                self.outlook.sets(None, _where(node, scope))

    def _read_Assign(self, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
        values: list[Value] = self._values(node.value, scope) if node.value else [None]
        if values == [None] and node.value and (text := paths.evaluate(node.value, scope, self._finder.cwd)):
            values = [ast.Constant(text)]
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Name) and not scope.is_class:
                self._bind(target.id, values, scope)
            else:
                self._use(values, node, scope)
                self._visit(target, scope)

    _read_AnnAssign = _read_Assign

    def _read_AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        self._visit(node.value, scope, looking=True)
        if isinstance(node.target, ast.Name):
            self._use(scope.look_up(node.target.id), node, scope)
        self._visit(node.target, scope)

    def _read_Global(self, node: ast.Global, scope: Scope) -> None:
        for name in node.names:
            scope.names[name] = scope.module.names.setdefault(name, [])

    def _read_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope) -> None:
        self._block([*node.args.defaults, *filter(None, node.args.kw_defaults)], scope)
        self._define(node, Function(node, scope.parent if scope.is_class and scope.parent else scope), scope)

    _read_AsyncFunctionDef = _read_FunctionDef

    def _read_ClassDef(self, node: ast.ClassDef, scope: Scope) -> None:
        inner = Scope(scope.source, scope, is_class=True)
        inner.bases = [value for base in node.bases for value in self._values(base, scope)]
        self._use([base for base in inner.bases if isinstance(base, str)], node, scope)
        for base in inner.bases:
            self.mention(base.names.get("__init_subclass__", ()) if isinstance(base, Scope) else ())
        self._block(node.keywords, scope)
        self._block(node.body, inner)
        self._define(node, inner, scope)

    def _define(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, value: Value, scope: Scope
    ) -> None:
        self._block(node.decorator_list, scope)
        self._bind(node.name, [value], scope)
        if node.decorator_list and scope.source.own and not scope.is_class:
            # A decorator may keep it, as a command line's does, to be called by no name of its own.
            decorators = [d.func if isinstance(d, ast.Call) else d for d in node.decorator_list]
            if all(isinstance(found, str) for d in decorators for found in self._values(d, scope)):
                self._registered.append(value)
            else:
                self.mention([value])

    def _read_If(self, node: ast.If, scope: Scope) -> None:
        self._visit(node.test, scope, looking=True)
        truth = _truth(ast.unparse(node.test) if _is_simple(node.test) else "", scope)
        if truth is not False:
            self._block(node.body, scope, certain=truth is True)
        if truth is not True:
            self._block(node.orelse, scope, certain=truth is False)

    def _read_For(self, node: ast.For, scope: Scope) -> None:
        self._visit(node.iter, scope, looking=True)
        self._block([node.target, *node.body, *node.orelse], scope, certain=False)

    def _read_Try(self, node: ast.Try, scope: Scope) -> None:
        self._block(node.body, scope)
        self._block([*node.orelse, *node.handlers], scope, certain=False)
        self._block(node.finalbody, scope)


def _where(node: ast.AST, scope: Scope) -> str:
    name = os.path.basename(scope.source.file) if scope.source.own else scope.source.name
    return f"({name}, line {getattr(node, 'lineno', 1)})"


def _text(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is_simple(test: ast.expr) -> bool:
    first = test.left if isinstance(test, ast.Compare) else test
    name = getattr(first, "id", getattr(first, "attr", ""))
    return name in ("__name__", "TYPE_CHECKING", "platform", "name")


def _truth(test: str, scope: Scope) -> bool | None:
    """For the few conditions that are the same on every run."""
    if test.endswith("TYPE_CHECKING") or test in ("sys.platform == 'win32'", "os.name == 'nt'"):
        return False
    return scope.source.name == "__main__" if test == "__name__ == '__main__'" else None
