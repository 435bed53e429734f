"""Ends a forked rank without taking apart the libraries that it shares with its template.

To free an object is to write to its page, which the kernel must then copy, so Python's whole exit costs a
rank with large libraries more than a second. The quick exit goes through Python's as far as the halting of
other threads. It then frees only the program's modules and those that the rank imported, and runs every
native exit handler but torch's.

The garbage collector tells the rank's objects from the template's, since it lists none that is frozen.
"""

import fcntl
import gc
import os
import stat
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import chain, compress
from types import GeneratorType, ModuleType
from typing import Any

from rankrun._base import kernel
from rankrun._rank.exit import finalizers, groups
from rankrun._rank.link import AgentLink
from rankrun._rank.shims import native_exit, python_exit


class _Inherited:
    """What a template notes for the exit of its ranks."""

    allows_it = False  # a cold rank has no template, and never ends quickly
    own_modules: list[ModuleType] = []  # noqa: RUF012  (the program's, such as test modules)
    capsules: list[object] = []  # noqa: RUF012
    # They stay frozen, since to order one among the other finalizers searches all that its frame leads to.
    generators: weakref.WeakSet[Any] = weakref.WeakSet()  # noqa: RUF012
    torchs_handlers: list[range] = []  # noqa: RUF012


class _Matters(dict[type, bool]):
    """Whether a class is one of modules or has a __del__. As a dict, it keeps the loop over objects in C."""

    def __missing__(self, kind: type) -> bool:
        self[kind] = issubclass(kind, ModuleType) or finalizers.has_finalizer(kind)
        return self[kind]


def freeze(is_library: Callable[[str], bool]) -> None:
    """Freezes a template's objects, but for those with a __del__, which each rank must still find.

    Call it in place of gc.freeze. Another call looks only at what has been made since.
    """
    objects = gc.get_objects()
    found = list(compress(objects, map(_Matters().__getitem__, map(type, objects))))
    del objects
    modules = _modules_among(found)
    _Inherited.own_modules += [module for module in modules if _is_programs(module, is_library)]
    _Inherited.capsules += _capsules_of(modules)
    _Inherited.torchs_handlers = native_exit.handlers_of("libtorch")
    _Inherited.allows_it = True
    _Inherited.generators.update(item for item in found if type(item) is GeneratorType)
    python_exit.freeze_all_but(
        [one for one in found if not issubclass(type(one), ModuleType | GeneratorType)]
    )


def rule_out() -> None:
    """Gives this rank Python's whole exit."""
    _Inherited.allows_it = False


def loses_nothing(link: AgentLink) -> bool:
    """Whether this rank may end quickly, once it has called every __del__."""
    # NCCL's threads must be stopped, by torch's destructors, before CUDA's own exit handlers run.
    if not _Inherited.allows_it or groups.uses_gpus():
        return False
    try:
        listed = set(map(id, gc.get_objects()))
        if id(link) not in listed or id(sys) in listed:
            return False  # the program has frozen its own objects, or thawed the template's
        return not _is_writing(link) and not python_exit.has_native_cleanup()
    except (OSError, MemoryError):
        return False


def doomed() -> list[Any]:
    """Returns what the quick exit may free: the rank's own objects, and those of the program's modules."""
    held = (finalizers.near(list(_namespace(module).values())) for module in _own_modules())
    return [*gc.get_objects(), *chain.from_iterable(held)]


def free_modules() -> None:
    """Frees the program's modules and those that the rank imported, and runs each module's own destructor."""
    for generator in list(_Inherited.generators):
        if not generator.gi_running:
            python_exit.call_finalizer(generator)
    _empty(_own_modules())
    survivors, capsules = _forget_new_modules()
    # As in Python, only a module that outlives a collection is emptied, so most destructors find globals.
    gc.collect()
    _empty(_modules_among([survivor() for survivor in survivors]))
    gc.collect()
    for capsule in _Inherited.capsules + capsules:
        python_exit.call_capsules_destructor(capsule)


def exit_natively(code: int) -> None:
    """Ends the process through the C library, without the handlers that take torch's operators back."""
    native_exit.drop(_Inherited.torchs_handlers)
    kernel.libc.exit(code)


def _own_modules() -> list[ModuleType]:
    """Returns the program's modules that are frozen. A rank runs its script in the template's __main__."""
    return _modules_among([sys.modules.get("__main__"), *_Inherited.own_modules])


def _forget_new_modules() -> tuple[list[weakref.ref[ModuleType]], list[object]]:
    """Takes what the rank imported out of sys.modules. Returns weak references to it, and its capsules."""
    modules = _modules_among(gc.get_objects())
    for module in modules:
        if sys.modules.get(name := _name(module)) is module:
            del sys.modules[name]
    return list(map(weakref.ref, modules)), _capsules_of(modules)


def _empty(modules: list[ModuleType]) -> None:
    for namespace in map(_namespace, modules):
        namespace.update(dict.fromkeys(name for name in namespace if name != "__builtins__"))


def _modules_among(objects: list[Any]) -> list[ModuleType]:
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, ModuleType)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def _namespace(module: object) -> dict[str, Any]:
    """Returns a module's globals. A lazy module would take any plainer question as its cue to import."""
    return vars(ModuleType)["__dict__"].__get__(module) or {}


def _name(module: ModuleType) -> str:
    return str(_namespace(module).get("__name__"))


def _file(module: ModuleType) -> str:
    file = _namespace(module).get("__file__")
    return file if type(file) is str else ""


def _is_programs(module: ModuleType, is_library: Callable[[str], bool]) -> bool:
    # The exit itself needs the standard library, wherever that is installed.
    is_standard = _name(module).partition(".")[0] in sys.stdlib_module_names
    return os.path.isabs(file := _file(module)) and not (is_standard or is_library(file))


def _is_foreign_extension(module: ModuleType) -> bool:
    file = _file(module)
    return file.endswith(tuple(EXTENSION_SUFFIXES)) and "/lib-dynload/" not in file


def _capsules_of(modules: list[ModuleType]) -> list[object]:
    """Returns the capsules of extension modules. One is how pybind11 gives a module a destructor."""
    namespaces = map(_namespace, filter(_is_foreign_extension, modules))
    values = chain.from_iterable(namespace.values() for namespace in namespaces)
    return [value for value in values if python_exit.is_capsule_with_destructor(value)]


def _is_writing(link: AgentLink) -> bool:
    """Whether a file that has a name, or a pipe to another process, is open for writing."""
    written, read = set(), set()
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2}:
        try:
            status, access = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError:
            continue  # the listing's own
        is_pipe = stat.S_ISFIFO(status.st_mode)
        if is_pipe and access == os.O_RDONLY:
            read.add((status.st_dev, status.st_ino))
        elif access != os.O_RDONLY and (is_pipe or (stat.S_ISREG(status.st_mode) and status.st_nlink)):
            written.add((status.st_dev, status.st_ino))
    return bool(written - read - link.streams)
