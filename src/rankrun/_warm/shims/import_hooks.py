"""Shows a watcher every import, for which Python has no hook that can be removed again.

It replaces importlib's private `_find_and_load`, which every import of a module that is not in sys.modules
goes through, and `builtins.__import__`, which every import statement does. A finder would not do: it would
have to answer `importlib.util.find_spec` too, with a spec that is not the module's own. Lazy imports are seen
through their filter. torch's private `set_eval_frame` keeps the watcher out of compiled code.
"""

import builtins
import sys
from collections.abc import Sequence
from typing import Any, Protocol

APPLIES_TO = "CPython 3.10 to 3.15, torch 2.6 to 2.16"

_bootstrap: Any = sys.modules["_frozen_importlib"]
_plain_load, _plain_import = _bootstrap._find_and_load, builtins.__import__
_plain_filter = getattr(sys, "get_lazy_imports_filter", lambda: None)()


class ImportWatcher(Protocol):
    def asking(self, name: str, scope: dict[str, Any] | None, names: Sequence[str], level: int) -> object:
        """Hears of an import statement. If this returns anything but None, `answered` follows with that."""

    def answered(self, token: Any) -> None:
        """Hears that the statement has succeeded."""

    def loading(self, name: str) -> object:
        """Hears that a module is wanted, and may put it in sys.modules. `loaded` follows in the same way."""

    def loaded(self, token: Any, error: BaseException | None) -> None:
        """Hears that the module has been loaded, or not."""


_watcher: ImportWatcher | None = None


def watch(watcher: ImportWatcher | None, *, statements: bool = True) -> None:
    """Makes this the one watcher. Statements are many, so one that needs only the loads should say so."""
    global _watcher
    _watcher = watcher
    _bootstrap._find_and_load = _find_and_load if watcher else _plain_load
    # A library may have put its own function in the place of this one, and that stays.
    if builtins.__import__ in (_plain_import, _import):
        builtins.__import__ = _import if watcher and statements else _plain_import
    if sys.version_info >= (3, 15) and sys.get_lazy_imports_filter() in (_plain_filter, _defer):
        sys.set_lazy_imports_filter(_defer if watcher and statements else _plain_filter)


def _find_and_load(name: str, import_: object, **options: object) -> Any:
    watcher = _watcher
    token = _call(watcher.loading, name) if watcher else None
    try:
        module = _plain_load(name, import_, **options)
    except BaseException as error:
        if watcher and token is not None:
            _call(watcher.loaded, token, error)
        raise
    if watcher and token is not None:
        _call(watcher.loaded, token, None)
    return module


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    watcher = _watcher
    token = _call(watcher.asking, name, globals, fromlist or (), level) if watcher else None
    try:
        module = _plain_import(name, globals, locals, fromlist, level)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        raise
    if watcher and token is not None:
        _call(watcher.answered, token)
    return module


def _defer(importer: str, name: str, names: Sequence[str] | None) -> bool:
    """Hears of each lazy import. One from a module in sys.modules takes its names at once, with no import."""
    if _plain_filter and not _plain_filter(importer, name, names):
        return False
    if (watcher := _watcher) and names and name in sys.modules:
        token = _call(watcher.asking, name, sys._getframe(1).f_globals, names, 0)
        if token is not None:
            _call(watcher.answered, token)
    return True


def _call(method: Any, *args: object) -> object:
    """Calls the watcher, which torch.compile would otherwise try to compile along with the program."""
    compiler: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    if compiler is None:
        return method(*args)
    before = compiler.set_eval_frame(None)
    try:
        return method(*args)
    finally:
        compiler.set_eval_frame(before)


# Tracebacks, a warning's stacklevel and torch.compile pass over the frames of this file name.
for _function in (_find_and_load, _import, _call):
    _function.__code__ = _function.__code__.replace(co_filename=_plain_load.__code__.co_filename)
