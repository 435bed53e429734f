"""Takes back what a wrongly preloaded import registered with native code, so that it can be done again.

torch.library ties each operator to an entry in the private `weakref.finalize._registry`, and calling that
entry removes the operator. Nothing removes a type that torch knows as opaque, so the private
`torch._C._register_opaque_type` is made to accept one again.
"""

import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

APPLIES_TO = "torch 2.6 to 2.14, CPython 3.10 to 3.13"


def finalizers() -> list[Any]:
    return list(weakref.finalize._registry)  # type: ignore[attr-defined]


def take_back(made: Iterable[Any]) -> None:
    """Calls those of an import's finalizers that are torch's. Others may remove what all ranks share."""
    for finalizer in reversed(list(made)):
        alive = finalizer.peek()
        if alive and getattr(alive[1], "__module__", "") == "torch.library":
            with suppress(Exception):  # the import then fails, with a better message
                finalizer()
    native: Any = sys.modules.get("torch._C")
    if plain := getattr(native, "_register_opaque_type", None):
        native._register_opaque_type = lambda name: native._is_opaque_type_registered(name) or plain(name)
