"""Offers a few functions of the private C modules behind `locale`, `random` and `importlib`.

Those are built in or small. The public modules would take a template milliseconds to import, and would then
be in sys.modules where a cold rank lacks them. The import lock has no public name at all.
"""

import _imp
import _locale
import os
from typing import Any

APPLIES_TO = "CPython 3.10 to 3.15"

acquire_import_lock, release_import_lock = _imp.acquire_lock, _imp.release_lock


def locale(wanted: str | None = None) -> str:
    """Sets the locale of every category if one is given, and returns the one in force."""
    return _locale.setlocale(_locale.LC_ALL, wanted)


def mersenne_twister() -> Any:
    """Makes a generator whose state is a flat tuple: its words, and then its place among them."""
    from _random import Random

    return Random()


def is_loading(spec: object) -> bool:
    """Reads the private flag by which importlib marks a module whose code is still running."""
    return bool(getattr(spec, "_initializing", False))


def variables() -> dict[bytes, bytes]:
    """Copies the private dict behind os.environ in one go, since another thread may be changing it."""
    copy: dict[bytes, bytes] = vars(os.environb)["_data"].copy()
    return copy
