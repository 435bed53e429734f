"""The pickler of a call. It sends by value whatever a rank could not import, and notes what it has sent."""

import dataclasses
import inspect
import io
import marshal
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from rankrun._launcher.shims import function_state
from rankrun._model.options import Options
from rankrun._model.stacks import is_library
from rankrun._plan.finding import Finder
from rankrun._rank import top_level
from rankrun._rank.top_level import Script
from rankrun._shipping.relocation import as_one_text

# cloudpickle keeps one list, for the whole process, of the modules that it pickles by value.
_registry_lock = threading.RLock()


class PicklingRules(NamedTuple):
    options: Options
    script: Script | None  # whose top level the rank runs first
    left: frozenset[str] = frozenset()  # its globals that stay as the top level has made them
    reducers: Mapping[type, Callable[[Any], Any]] = {}
    more_globals: Mapping[str, object] = {}  # to send although no function in the pickle brings them


class _MainNamespace:
    def __reduce__(self) -> tuple[Any, ...]:
        return top_level.main_namespace, ()


class CallPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, rules: PicklingRules) -> None:
        super().__init__(file)
        self._rules = rules
        self.met: set[str] = set()  # the globals that it has left out
        self.uses_main = False  # it holds something that the caller's script has defined
        self.lacks_values = False  # it holds a function whose globals it has left out
        self.by_value: dict[int, object] = {}
        self.references: dict[str, None] = {}  # the modules that it names
        self.code: dict[CodeType, None] = {}
        self.finder = Finder(sys.path, rules.options, os.getcwd())
        self._considered = {"__main__"}
        self._registered: list[ModuleType] = []

    def __enter__(self) -> "CallPickler":
        _registry_lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for module in self._registered:
                cloudpickle.unregister_pickle_by_value(module)
        finally:
            _registry_lock.release()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is CodeType:
            return marshal.loads, (marshal.dumps(item),)  # cloudpickle would leave out the file's name
        if reduce := self._rules.reducers.get(type(item)):
            return reduce(item)
        if issubclass(type(item), ModuleType):
            if self._travels_by_name(item.__name__):
                self.references[item.__name__] = None
            return super().reducer_override(item)
        is_definition = issubclass(type(item), type | FunctionType)
        if not (is_definition or _is_wrapper_in_main(item)):
            if item is dataclasses.MISSING:  # a dataclass's fields hold it, and are read by its identity
                return getattr, (dataclasses, "MISSING")
            return as_one_text(item) or super().reducer_override(item)
        module = getattr(item, "__module__", None)
        self.uses_main |= module == "__main__"
        script = self._rules.script
        name = script.name_of(item) if script else None
        if name and (outer := name.partition(".")[0]) in self._rules.left:
            self.met.add(outer)
            return top_level.definition, (name,)
        if not is_definition:
            # What functools.cache makes goes by its name, and must still bring its function's globals.
            goes_by_name = name and isinstance(item.__reduce_ex__(self.proto), str)
            return (top_level.definition, (name, item.__wrapped__)) if goes_by_name else NotImplemented
        by_name = isinstance(module, str) and self._travels_by_name(module)
        reduced = super().reducer_override(item)
        if reduced is NotImplemented:
            if by_name:
                self.references[str(module)] = None
        elif module != "builtins":
            self.by_value[id(item)] = item
            if isinstance(item, FunctionType):
                return self._function(item, reduced)
            if name:  # the top level may have registered its class, or made instances of it
                return top_level.own_class, (name, *reduced[:2]), *reduced[2:]
        return reduced

    def _function(self, function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        self.code[function.__code__] = None
        function_state.add_class_globals(function, reduced)
        if not (self._rules.script and function.__globals__ is top_level.main_namespace()):
            return reduced
        self.uses_main = True
        sent = function_state.globals_in(reduced)
        for name in self._rules.left & sent.keys():
            self.met.add(name)
            self.lacks_values = True
            del sent[name]
        return function_state.in_namespace(reduced, _MainNamespace())

    def _travels_by_name(self, name: str) -> bool:
        module = sys.modules.get(name)
        if module is None:
            return False
        if name not in self._considered:
            self._considered.add(name)
            if name not in cloudpickle.list_registry_pickle_by_value() and not self._is_importable(module):
                cloudpickle.register_pickle_by_value(module)
                self._registered.append(module)
        return name != "__main__" and name not in cloudpickle.list_registry_pickle_by_value()

    def _is_importable(self, module: ModuleType) -> bool:
        """Tells whether a rank would find this very module. Test runners load by path, or from memory."""
        name = getattr(module, "__name__", "")
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "rankrun" or sys.modules.get(name) is not module:
            return True
        found = self.finder.find(package)
        if found and is_library(found.origin or "") and found.origin == _file_of(sys.modules.get(package)):
            return True  # an installed package may have its own ways to find its parts
        file = _file_of(module)
        if not file:
            return found is not None
        if not file.endswith(".py"):
            return True  # native code cannot travel
        if spec := self.finder.find(name):
            return os.path.realpath(spec.origin or "") == os.path.realpath(file)
        # It may be part of an installed namespace package, or have a made-up file as torch.ops has.
        return found is not None and (is_library(file) or not os.path.isabs(file))


def _is_wrapper_in_main(item: object) -> bool:
    """Runs none of the object's code."""
    if not callable(item) or inspect.getattr_static(item, "__module__", "") != "__main__":
        return False
    return inspect.getattr_static(item, "__wrapped__", None) is not None


def _file_of(module: ModuleType | None) -> str:
    file = getattr(module, "__file__", None)
    return file if isinstance(file, str) else ""
