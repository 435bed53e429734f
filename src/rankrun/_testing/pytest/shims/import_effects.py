"""Patches `atexit.register` and `tempfile.mkdtemp` while a template imports tests.

Test modules are imported once for many ranks, and Python has no hook for these two effects. A module
that imports one of the names meanwhile keeps the wrapper, which afterwards only passes its calls on.
This also disarms the entries of `weakref.finalize._registry`.
"""

import atexit
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import pytest

APPLIES_TO = "CPython 3.10 to 3.15"


@contextmanager
def noting_exit_handlers(note: Callable[[str], object]) -> Iterator[None]:
    """Calls `note` with the file of each caller of `atexit.register`."""
    with pytest.MonkeyPatch.context() as patch:
        _spy(patch, atexit, "register", lambda: note(sys._getframe(2).f_code.co_filename))
        yield


@contextmanager
def temporary_folders_in(parent: str) -> Iterator[None]:
    """Gives `mkdtemp`, and so TemporaryDirectory, another default parent."""
    plain, active = tempfile.mkdtemp, True

    def mkdtemp(suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
        if dir is None and active and not isinstance(suffix or prefix, bytes):
            os.makedirs(dir := parent, mode=0o700, exist_ok=True)
        return plain(suffix, prefix, dir)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "mkdtemp", mkdtemp)
        try:
            yield
        finally:
            active = False


def disarm_finalizers() -> None:
    """Keeps every `weakref.finalize` so far from running at the exit of this process and its forks."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _spy(patch: pytest.MonkeyPatch, module: object, name: str, note: Callable[[], object]) -> None:
    plain = getattr(module, name)

    @wraps(plain)
    def spy(*args: Any, **kwargs: Any) -> Any:
        note()
        return plain(*args, **kwargs)

    patch.setattr(module, name, spy)
