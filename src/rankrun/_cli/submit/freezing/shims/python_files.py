"""Makes Python import, open and run the submitted version of each file that has been edited since.

Paths stay the real ones, so `__file__` leads into the project. A file that has not changed is left to
Python's own code. For one that has, the bytecode cache is neither read nor written: it is the edited file's.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import CodeType

APPLIES_TO = "CPython 3.10 to 3.15"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rankrun._cli.submit.freezing.snapshot import FrozenFiles

    _Adjust = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]

_WRITES = os.O_WRONLY | os.O_RDWR


def install(frozen: "FrozenFiles") -> None:
    _patch_files(frozen)
    _patch_imports(frozen)
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if "__file__" not in vars(sys.modules["__main__"]) and _is_replaced(frozen, script):
        # Python reads a script natively, unless the path has an importer, as that of a zip file does.
        path = os.path.join(os.getcwd(), script)
        sys.path_importer_cache[path] = _EditedScript(path)


def _is_replaced(frozen: "FrozenFiles", path: object) -> bool:
    return bool((key := frozen.key_of(path)) and frozen.replaces(key))


class _Diverted:
    """Stands for a built-in function. A Python function would turn into a method where a class holds it."""

    def __init__(self, module: "Any", name: str, adjust: "_Adjust") -> None:
        self.__wrapped__, self._adjust = getattr(module, name), adjust
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name
        self.__doc__ = self.__wrapped__.__doc__

    def __call__(self, *args: "Any", **keywords: "Any") -> "Any":
        adjusted = self._adjust(args, keywords)
        try:
            return None if adjusted is None else self.__wrapped__(*adjusted, **keywords)
        except BaseException as error:
            if error.__traceback__:  # the error is the caller's, so this frame stays out of it
                error.__traceback__ = error.__traceback__.tb_next
            raise

    def __reduce__(self) -> str:
        return self.__name__


def _patch_files(frozen: "FrozenFiles") -> None:
    real_stat, real_open = os.stat, os.open
    judged: dict[str, tuple[object, bool]] = {}

    def reading(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        if args and keywords.get("dir_fd") is None and _is_replaced(frozen, args[0]):
            return (frozen.copy_of(frozen.key_of(args[0])), *args[1:])
        return args

    def opening(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        path = args[0] if args else keywords.get("file")
        if str(args[1] if len(args) > 1 else keywords.get("mode", "")).strip("rbt"):
            frozen.note_write(path)
        elif len(args) < 8 and not keywords.get("opener") and _is_replaced(frozen, path):
            copy = frozen.copy_of(frozen.key_of(path))
            keywords["opener"] = lambda _, flags: real_open(copy, flags)  # so that it keeps its name
        return args

    def opening_descriptor(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        flags = args[1] if len(args) > 1 else keywords.get("flags", 0)
        if not (isinstance(flags, int) and flags & _WRITES):
            return reading(args, keywords)
        frozen.note_write(args[0] if args else keywords.get("path"))
        return args

    def looking(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        """Caches go by a source's size and time, so those must be of the version that is read."""
        if not (args and keywords.get("dir_fd") is None and (key := frozen.key_of(args[0]))):
            return args
        if not keywords.get("follow_symlinks", True) and frozen.is_link(key):
            return args
        try:
            found = real_stat(key)
            stamp = (found.st_ino, found.st_size, found.st_ctime_ns)
        except OSError:
            stamp = None
        if key not in judged or judged[key] != (stamp, False):  # each traceback looks at all its files
            judged[key] = (stamp, frozen.replaces(key))
        return (frozen.copy_of(key), *args[1:]) if judged[key][1] else args

    def looking_at_link(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        """Archivers take a file's size from here, and then read that many bytes."""
        return looking(args, {**keywords, "follow_symlinks": False})

    def moving(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...]":
        for path in (*args, keywords.get("src"), keywords.get("dst")):
            frozen.note_write(path)
        return args

    def removing(args: "tuple[Any, ...]", keywords: "dict[str, Any]") -> "tuple[Any, ...] | None":
        if not args or keywords.get("dir_fd") is not None:
            return args
        is_only_frozen = _is_replaced(frozen, args[0]) and not os.access(
            args[0], os.F_OK, follow_symlinks=False
        )
        frozen.note_write(args[0])
        return None if is_only_frozen else args

    _replace_everywhere(
        _Diverted(io, "open", opening),
        _Diverted(io, "open_code", reading),
        _Diverted(os, "open", opening_descriptor),
        _Diverted(os, "stat", looking),
        _Diverted(os, "lstat", looking_at_link),
        *(_Diverted(os, name, moving) for name in ("rename", "replace")),
        *(_Diverted(os, name, removing) for name in ("remove", "unlink")),
    )


def _replace_everywhere(*stand_ins: _Diverted) -> None:
    """Also mends what is loaded already: tokenize keeps an `open`, and so does a class of 3.10's pathlib."""
    by_original = {id(one.__wrapped__): one for one in stand_ins}
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([one for one in stand_ins if one.__wrapped__ in able])
    standard = sys.stdlib_module_names - set(sys.builtin_module_names)
    owners: list[object] = [builtins, *(sys.modules[name] for name in standard & sys.modules.keys())]
    owners += [one for one in vars(sys.modules.get("pathlib", io)).values() if isinstance(one, type)]
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in by_original:
                setattr(owner, name, by_original[id(value)])


def _patch_imports(frozen: "FrozenFiles") -> None:
    get_code, get_data, find_spec = SourceFileLoader.get_code, SourceFileLoader.get_data, FileFinder.find_spec
    real_folders: dict[str, str] = {}

    def data_of(self: SourceFileLoader, path: str) -> bytes:
        return frozen.content(frozen.key_of(path)) if _is_replaced(frozen, path) else get_data(self, path)

    def code_of(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if not _is_replaced(frozen, self.path):
            return get_code(self, fullname)
        return self.source_to_code(self.get_data(self.path), self.path)

    def spec_of(self: FileFinder, fullname: str, target: "Any" = None) -> ModuleSpec | None:
        """Finds a module that has been deleted since, or that a new package hides."""
        found = find_spec(self, fullname, target)
        folder = os.path.abspath(self.path)
        if folder not in real_folders:
            real_folders[folder] = os.path.realpath(folder)
        if real_folders[folder] not in frozen.code_folders:
            return found
        stem = os.path.join(folder, fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if (
                (key := frozen.key_of(path))
                and found
                and found.origin
                and os.path.abspath(found.origin) == path
            ):
                break
            if key and not isinstance(found and found.loader, machinery.ExtensionFileLoader):
                return found if frozen.was_written(key) else _spec(fullname, path, stem)
        if found is None and os.path.realpath(stem) in frozen.code_folders:
            found = ModuleSpec(fullname, None)  # part of a namespace package
            found.submodule_search_locations = [stem]
        return found

    def deleted_folder(path: str) -> FileFinder:
        if os.path.realpath(path) not in frozen.code_folders:
            raise ImportError(path)
        return FileFinder(path, (SourceFileLoader, machinery.SOURCE_SUFFIXES))

    SourceFileLoader.get_data = data_of  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_code = code_of  # type: ignore[method-assign, assignment]
    FileFinder.find_spec = spec_of  # type: ignore[method-assign, assignment]
    sys.path_hooks.append(deleted_folder)
    for path in [path for path, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[path]


def _spec(name: str, path: str, stem: str) -> ModuleSpec:
    spec = ModuleSpec(name, SourceFileLoader(name, path), origin=path)
    spec.has_location = True
    spec.submodule_search_locations = None if path == stem + ".py" else [stem]
    return spec


class _EditedScript(SourceFileLoader):
    """Is the importer and the loader of __main__, for a Python that was started on an edited script."""

    def __init__(self, path: str) -> None:
        super().__init__("__main__", path)

    def find_spec(self, fullname: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, origin=self.path) if fullname == "__main__" else None

    def get_code(self, fullname: str) -> CodeType:
        return compile("exec(__loader__.enter(globals()))", "<submitted>", "exec")

    def enter(self, namespace: "dict[str, Any]") -> CodeType:
        """Makes all look as it does for a script, and returns the script's code."""
        del sys.path_importer_cache[self.path]
        sys.path[:1] = (
            [] if getattr(sys.flags, "safe_path", 0) else [os.path.dirname(os.path.realpath(self.path))]
        )
        loader = SourceFileLoader("__main__", self.path)
        namespace.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        return loader.source_to_code(loader.get_data(self.path), self.path)
