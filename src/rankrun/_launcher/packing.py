"""Pickles a call for the ranks, and unpickles what they send back.

A rank does not run the caller's main script. So whatever it could not import travels by value, and the
modules that travel by name are what a scout imports.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from rankrun._launcher.shims.class_globals import add_class_globals
from rankrun._model.options import Options
from rankrun._model.program import PreloadPlan
from rankrun._model.stacks import is_library
from rankrun._plan import preloading
from rankrun._plan.check import check_preload
from rankrun._plan.finding import Finder
from rankrun._rank import pickles
from rankrun._shipping.relocation import as_one_text

# cloudpickle keeps one list, for the whole process, of the modules that it pickles by value.
_registry_lock = threading.RLock()


def pack(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    backend: str | None,
) -> tuple[bytes, PreloadPlan | None]:
    """Gives the payload for _rank/function.py, and what to preload for it."""
    buffer = io.BytesIO()
    with _CallPickler(buffer, options) as pickler:
        try:
            pickler.dump((fn, args, kwargs))
        except Exception as error:
            raise TypeError(_explain(fn, args, kwargs, options, error)) from None
        files = {code.co_filename for code in pickler.code}
        pickler.dump((dict(pickler.by_value), {file: linecache.getlines(file) for file in files}))
    pickles.sent_classes.update({key: it for key, it in pickler.by_value.items() if isinstance(it, type)})
    if not options.cold:
        check_preload(options, pickler.finder)
    payload = buffer.getvalue()
    group = backend is not None and options.framework in ("torch", "deepspeed")
    return payload, preloading.for_function(payload, pickler.references, options, group=group)


def rebuilt(pickled: bytes) -> BaseException | None:
    """Unpickles a rank's own exception, for a `__cause__`."""
    try:
        error = unpack(pickled)
    except Exception:
        return None  # there is none, or its class is not known here; the failure's text has it
    return error if isinstance(error, BaseException) else None


def unpack(payload: bytes) -> Any:
    """Unpickles a rank's result or exception. Classes sent by value come back as the caller's own."""
    return pickle.loads(payload)


def take_result(payloads: dict[int, bytes], rank: int) -> Any:
    """Unpickles a rank's value and frees its payload. Gives None for another node's launcher's rank."""
    try:
        return unpack(payloads.pop(rank)) if rank in payloads else None
    except Exception as error:
        raise TypeError(
            f"the result of rank {rank} cannot be unpickled here ({type(error).__name__}: {error}). "
            "Return plain data, or tensors on a device that this process has."
        ) from error


class _CallPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Notes what the pickle holds, and sends by value whatever a rank could not import."""

    def __init__(self, file: io.BytesIO, options: Options) -> None:
        super().__init__(file)
        self.by_value: dict[int, object] = {}
        self.references: dict[str, None] = {}  # the modules that it names
        self.code: dict[CodeType, None] = {}
        self.finder = Finder(sys.path, options, os.getcwd())
        self._considered = {"__main__"}
        self._registered: list[ModuleType] = []

    def __enter__(self) -> "_CallPickler":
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
        if issubclass(type(item), ModuleType):
            if self._travels_by_name(item.__name__):
                self.references[item.__name__] = None
            return super().reducer_override(item)
        if not issubclass(type(item), type | FunctionType):
            return as_one_text(item) or super().reducer_override(item)
        module = getattr(item, "__module__", None)
        by_name = isinstance(module, str) and self._travels_by_name(module)
        reduced = super().reducer_override(item)
        if reduced is NotImplemented:
            if by_name:
                self.references[str(module)] = None
        elif module != "builtins":
            self.by_value[id(item)] = item
            if isinstance(item, FunctionType):
                self.code[item.__code__] = None
                add_class_globals(item, reduced)
        return reduced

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


def _file_of(module: ModuleType | None) -> str:
    file = getattr(module, "__file__", None)
    return file if isinstance(file, str) else ""


def _explain(
    fn: object, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, error: Exception
) -> str:
    """Names the argument or variable that cannot be pickled, which pickle's own error does not."""
    name = getattr(fn, "__name__", type(fn).__name__)
    parts = [(f"argument {index + 1} of {name}", value) for index, value in enumerate(args)]
    parts += [(f"the argument {key!r} of {name}", value) for key, value in kwargs.items()]
    parts += [(f"the variable {key!r}, which {name} uses,", value) for key, value in _captured(fn).items()]
    what = next((what for what, value in parts if not _can_pickle(value, options)), f"the function {name}")
    return (
        f"{what} cannot be pickled ({error}). Pass plain data or tensors, "
        "and open files, locks and connections inside the function."
    )


def _captured(fn: object) -> dict[str, object]:
    import inspect

    try:
        found = inspect.getclosurevars(fn)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}
    return {**found.nonlocals, **found.globals}


def _can_pickle(value: object, options: Options) -> bool:
    try:
        with _CallPickler(io.BytesIO(), options) as pickler:
            pickler.dump(value)
    except Exception:
        return False
    return True
