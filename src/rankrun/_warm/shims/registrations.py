"""Takes back what a wrongly preloaded import registered with torch, so that it can be done again.

torch refuses most registrations a second time, and keeps them where no comparison of modules can see them.
Here each gets an entry in the private `weakref.finalize._registry`, which shows what an import has made.

    a new torch.library.Library     has an entry already, and its private `_destroy` empties it
    an addition to an older one     cannot be removed singly, so it goes to a new twin of that library
    an operator's Python kernel     is noted by a wrapper of the private `OperatorBase.py_impl`
    a node of torch's C++ pytrees   is found in optree's private `_NODETYPE_REGISTRY`
    an opaque type                  cannot be removed, so `torch._C._register_opaque_type` accepts it again
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

APPLIES_TO = "torch 2.6 to 2.16, CPython 3.10 to 3.15"

_KERNEL_TABLES = ("py_kernels", "python_key_table", "functorch_table")
_tree_nodes: set[object] = set()  # that have a finalizer


def finalizers() -> list[Any]:
    return list(weakref.finalize._registry)  # type: ignore[attr-defined]


@contextmanager
def kept_apart() -> Iterator[None]:
    """Gives a finalizer to all that is registered meanwhile, if torch has been loaded before."""
    alive = (finalizer.peek() for finalizer in finalizers())
    libraries = [entry for entry in alive if entry and _is_torchs(entry[1])]
    with ExitStack() as stack:
        for library, *_ in libraries:
            if library.m is not None:
                stack.callback(_Detour(library).end)
        if libraries:  # torch itself may be out of sys.modules
            stack.enter_context(_noting_kernels(libraries[0][1].__globals__["torch"]._ops.OperatorBase))
        yield
    if registry := sys.modules.get("optree.registry"):
        for key in registry._NODETYPE_REGISTRY.keys() - _tree_nodes:
            _tree_nodes.add(key)
            if isinstance(key, tuple):  # the others are optree's own, and in no namespace
                weakref.finalize(registry, _remove_tree_node, registry._C, *key).atexit = False


def take_back(made: Iterable[Any]) -> None:
    """Calls those of an import's finalizers that are torch's. Others may remove what all ranks share."""
    for finalizer in reversed(list(made)):
        if not (alive := finalizer.peek()):
            continue
        owner, function, *_ = alive
        with suppress(Exception):  # the import then fails, with a better message
            if _is_torchs(function):
                owner._destroy()  # torch 2.6's finalizer leaves that to the garbage collector
            if _is_torchs(function) or function in (_remove_kernel, _remove_tree_node):
                finalizer()
    native: Any = sys.modules.get("torch._C")
    if plain := getattr(native, "_register_opaque_type", None):
        native._register_opaque_type = lambda name: native._is_opaque_type_registered(name) or plain(name)
    if operators := sys.modules.get("torch._ops"):
        # This is only a cache, and would go on giving out the operators of dropped modules.
        cache = vars(operators.ops.higher_order)
        cache["_dir"].clear()
        for name in [name for name, it in cache.items() if isinstance(it, operators.HigherOrderOperator)]:
            del cache[name]


def _is_torchs(function: object) -> bool:
    return getattr(function, "__module__", "") == "torch.library"


@contextmanager
def _noting_kernels(operator_class: Any) -> Iterator[None]:
    plain, is_open = operator_class.py_impl, True

    def py_impl(operator: Any, k: object) -> Any:
        # A module may keep this function, and call it in a rank.
        if is_open and not any(k in getattr(operator, table) for table in _KERNEL_TABLES):
            weakref.finalize(operator, _remove_kernel, weakref.ref(operator), k).atexit = False
        return plain(operator, k)

    operator_class.py_impl = py_impl
    try:
        yield
    finally:
        operator_class.py_impl, is_open = plain, False


def _remove_kernel(reference: Callable[[], Any], key: object) -> None:
    if operator := reference():
        for table in _KERNEL_TABLES:
            getattr(operator, table).pop(key, None)
        operator._dispatch_cache.clear()


def _remove_tree_node(native: Any, namespace: str, kind: type) -> None:
    native.unregister_node(kind, namespace)


class _Detour:
    """Stands in for a library's native half, `m`. torch has hundreds, so a twin is made only at first use."""

    def __init__(self, library: Any) -> None:
        self._library, self._before = library, dict(vars(library))
        self._twin: Any = None
        library.m = self

    def __getattr__(self, name: str) -> Any:
        library = self._library
        if self._twin is None:
            kind = "FRAGMENT" if library.kind == "DEF" else library.kind  # a namespace has only one DEF
            twin = self._twin = type(library)(library.ns, kind, library.dispatch_key)
            library._op_defs, library._op_impls = twin._op_defs, twin._op_impls
            library._registration_handles.append(SimpleNamespace(destroy=twin._destroy))
        return getattr(self._twin.m, name)

    def reset(self) -> None:
        """The library is being destroyed, as when an operator is defined anew."""
        self.end()
        self._library.m.reset()

    def end(self) -> None:
        if self._library.m is self:
            vars(self._library).update(self._before)
