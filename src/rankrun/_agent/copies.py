"""Marks the copy of rankrun that this agent runs from as being in use, and removes old ones beside it."""

import contextlib
import fcntl
import os
import time

from rankrun._base import install

_ALWAYS_KEPT = 5
_UNUSED_TIME = 60 * 86400.0  # a job that waits in a queue holds no lock


def tend() -> None:
    """The lock lasts as long as this process and its forks. Nothing here may keep a job from starting."""
    with contextlib.suppress(OSError):
        mark = os.open(os.path.join(install.HOME, install.COPY_MARK), os.O_RDWR)
        os.utime(mark)
        fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
        copies = sorted((_last_use(it.path), it.path) for it in os.scandir(os.path.dirname(install.HOME)))
        for used, folder in copies[:-_ALWAYS_KEPT]:
            if used < time.time() - _UNUSED_TIME:
                _remove(folder)


def _last_use(folder: str) -> float:
    try:
        return os.stat(os.path.join(folder, install.COPY_MARK)).st_mtime
    except FileNotFoundError:  # its unpacking has only begun, or was cut short
        return os.stat(folder).st_mtime


def _remove(folder: str) -> None:
    import shutil

    with contextlib.suppress(OSError), open(os.path.join(folder, install.COPY_MARK), "ab") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark.close()  # NFS cannot remove a folder with an open file
        shutil.rmtree(folder)
