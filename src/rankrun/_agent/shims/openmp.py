"""Removes the files in /dev/shm by which LLVM's and Intel's OpenMP notice a second copy of themselves.

conda's torch and MKL use those. Each fork makes a file, and only a full exit removes it. So every template,
scout and stopped rank would leave one, until a long test session has filled a container's /dev/shm.
"""

import os
import time
from contextlib import suppress

APPLIES_TO = "LLVM's OpenMP 23"

_FOLDER, _PREFIX = "/dev/shm", "__KMP_REGISTERED_LIB_"  # the pid and the uid follow
_SINCE = time.time() - 1  # a file's clock is coarse

_earlier: set[str] = set()  # thousands may have piled up, too many to look at again after each test


def remove_registrations() -> None:
    """Removes those of this user's processes that have come and gone since the agent began."""
    with suppress(OSError):
        for name in set(os.listdir(_FOLDER)) - _earlier:
            pid, _, user = name.removeprefix(_PREFIX).partition("_")
            if name.startswith(_PREFIX) and user == str(os.getuid()) and not os.path.exists(f"/proc/{pid}"):
                with suppress(OSError):  # another agent was quicker
                    if os.lstat(f"{_FOLDER}/{name}").st_mtime > _SINCE:
                        os.unlink(f"{_FOLDER}/{name}")
                    else:
                        _earlier.add(name)
