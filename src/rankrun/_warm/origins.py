"""Tells installed libraries, which ranks may share, from the program's own modules, which are fresh."""

import os
import sys
from binascii import crc32
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import FrameType, FunctionType, ModuleType
from typing import Any

from rankrun._base import install
from rankrun._warm.shims import built_in

STANDARD, LIBRARY, OWN, ABSENT = "standard", "library", "own", "absent"

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_RANKRUN_FOLDER = install.PACKAGE + os.sep
_SITE_FOLDERS = {"site-packages", "dist-packages"}


def top(name: str) -> str:
    return name.partition(".")[0]


def lineage(name: str) -> list[str]:
    """Lists a module's packages, outermost first, and then the module."""
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def namespace(module: object) -> dict[str, object]:
    """Returns a module's variables without running its code, which a lazy module does for any attribute."""
    try:
        found: dict[str, object] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found


def is_module(value: object) -> bool:
    """Unlike isinstance, this does not wake a lazy object by asking for its __class__."""
    return issubclass(type(value), ModuleType)


def module_of(value: object) -> object:
    """Returns the name of the module that defines a class, a function or an object's class."""
    try:
        # A lazy object would wake if it were asked itself, so a plain one's class answers for it.
        return (value if callable(value) else type(value)).__module__
    except Exception:  # a lazy stand-in for something that is not installed
        return None


def packages_in(modules: Iterable[object]) -> set[str]:
    """Names the packages whose modules, classes or functions these modules have among their variables."""
    values = [value for module in modules for value in list(namespace(module).values())]
    names = (
        namespace(value).get("__name__") if is_module(value) else module_of(value)
        for value in values
        if issubclass(type(value), ModuleType | FunctionType | type)
    )
    return set(map(top, map(str, names)))


def whole(name: str) -> Any:
    """Returns a module that has been loaded to its end, or None. To call into half of torch can crash."""
    module = sys.modules.get(name)
    return None if built_in.is_loading(namespace(module).get("__spec__")) else module


def identity(file: str) -> object:
    """Returns what changes whenever the file does."""
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def stamp_of(files: list[str]) -> str:
    """Sums up files, so that what was learned about them ends with an edit."""
    return f"{crc32(ascii([*map(identity, files)]).encode()):x}"


def location(package: str) -> str:
    """Returns the file or folder that a top-level name stands for or would be loaded from, or ""."""
    return _places(package)[0]


def _places(package: str) -> tuple[str, list[str]]:
    """Returns its location, and the folders in which its modules are looked for."""
    folders: Any
    if package in sys.modules:
        known = namespace(sys.modules[package])
        file, folders = known.get("__file__"), known.get("__path__")
    else:
        try:
            spec = find_spec(package)
        except Exception:  # some finder's own; the import will meet it again
            spec = None
        if spec is None:
            return "", []
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    folders = list(folders or ())
    return str(file or next(iter(folders), "built-in")), folders


class Origins:
    """Sorts modules by where their files are."""

    def __init__(self) -> None:
        self._installed: dict[str, set[str]] = {}
        self._of_file: dict[tuple[str, str], str] = {}

    def of(self, name: str) -> str:
        """Sorts a module that may not have been loaded. Its package's parts may have different origins."""
        package = top(name)
        place, folders = _places(package)
        if len(folders) < 2:
            return self.of_file(package, place)
        part = PathFinder.find_spec(name.split(".")[1], folders) if "." in name else None
        if part and part.origin:
            return self.of_file(package, part.origin)
        return LIBRARY if any(self.of_file(package, folder) == LIBRARY for folder in folders) else OWN

    def of_scope(self, scope: dict[str, object]) -> str:
        """Sorts running code by its globals."""
        package, file = top(str(scope.get("__name__"))), scope.get("__file__")
        if package == "__main__":
            return OWN
        return self.of_file(package, file) if isinstance(file, str) else STANDARD

    def of_file(self, package: str, file: str) -> str:
        if (package, file) not in self._of_file:
            self._of_file[package, file] = self._sort(package, file)
        return self._of_file[package, file]

    def caller(self, frame: FrameType | None) -> tuple[str, bool]:
        """Returns the program's innermost line, and whether a library's code runs inside that."""
        through_library = False
        while frame:
            origin = self.of_scope(frame.f_globals)
            if origin == OWN and frame.f_code.co_filename != install.BOOT_FILE:
                return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}", through_library
            through_library |= origin == LIBRARY
            frame = frame.f_back
        return "", through_library

    def _sort(self, package: str, file: str) -> str:
        if not file:
            return ABSENT
        if file == "built-in" or file.startswith(_RANKRUN_FOLDER):
            return STANDARD
        parts = file.split(os.sep)
        if not _SITE_FOLDERS.isdisjoint(parts):
            return LIBRARY
        if file.startswith(_STANDARD_FOLDER):
            return STANDARD
        # pip --target, and some sites' module systems, install into a folder of any name.
        folders = (os.sep.join(parts[:index]) for index, part in enumerate(parts) if top(part) == package)
        return LIBRARY if any(package in self._installed_in(folder) for folder in folders) else OWN

    def _installed_in(self, folder: str) -> set[str]:
        """Lists the top-level names that an installer has recorded for this folder."""
        if folder not in self._installed:
            names = self._installed[folder] = set()
            for entry in listing(folder):
                record = os.path.join(folder, entry, "RECORD")
                if entry.endswith(".dist-info") and os.access(record, os.R_OK):
                    with open(record, errors="replace") as lines:
                        names.update(top(line.partition("/")[0]) for line in lines)
        return self._installed[folder]


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []
