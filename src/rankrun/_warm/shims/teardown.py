"""Keeps a forked rank's exit from taking apart what it shares with the template and the other ranks.

It finds torch.library's `_del_library` in the private registry of `weakref.finalize`, and tempfile's
`_TemporaryFileCloser` objects.
"""

import gc
import sys
import weakref

from rankrun._model.stacks import is_library
from rankrun._rank.exit import quick
from rankrun._rank.shims.python_exit import never_finalize

APPLIES_TO = "torch 2.6 to 2.16, CPython 3.10 to 3.15"

_UNDO = "torch.library", "_del_library"


def freeze() -> None:
    """Freezes a template's objects, in place of gc.freeze. It may be called again after further imports."""
    spare_operators()
    quick.freeze(is_library)
    spare_temporary_files()  # last, when the collector lists only the few objects with a __del__


def spare_operators() -> None:
    """Stops torch.library taking each operator back at exit, which saves nothing and outlasts a short job."""
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        # By its name, since torch may be hidden on the shelf.
        if (getattr(info.func, "__module__", ""), getattr(info.func, "__name__", "")) == _UNDO:
            finalizer.atexit = False


def spare_temporary_files() -> None:
    """Stops the first rank that ends from removing a temporary file that was made at import."""
    if closer := getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None):
        for item in gc.get_objects():
            if type(item) is closer:
                never_finalize(item)
