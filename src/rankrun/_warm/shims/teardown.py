"""Keeps a forked rank's exit from taking apart what it shares with the template and the other ranks."""

import gc
import sys
import weakref

from rankrun._rank.exit.finalizers import never_free


def spare_operators() -> None:
    """torch.library takes each operator back at exit, which saves nothing and outlasts a short job."""
    undo = getattr(sys.modules.get("torch.library"), "_del_library", None)
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        if info.func is undo:
            finalizer.atexit = False


def spare_temporary_files() -> None:
    """One that was made at import must outlast the first rank that ends."""
    if closer := getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", None):
        never_free([item for item in gc.get_objects() if type(item) is closer])
