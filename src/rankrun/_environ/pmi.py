"""Speaks PMI-1, the line protocol of the store that Hydra serves on the descriptor PMI_FD.

Hydra ends the job when a process that spoke to it exits without `finalize`, and hangs up after that word.
So it is sent only at exit, and only if no MPI library has taken over the conversation.
"""

import atexit
import contextlib
import os
import select
import stat
import time
from collections.abc import Mapping

from rankrun._base import proc
from rankrun._base.numbers import whole_number

# The descriptor that is owed a `finalize`, by process: a forked child owes nothing.
_owed: dict[int, int] = {}


def share(env: Mapping[str, str], key: str, value: str | None, timeout: float) -> str:
    """Stores `value` if there is one, waits for all ranks, and returns what is under `key`."""
    deadline = time.monotonic() + timeout
    descriptor = whole_number(env.get("PMI_FD", ""))
    if descriptor is None or not _is_socket(descriptor):
        raise ConnectionError(
            "PMI_FD names no open socket, as happens below a wrapper that closes descriptors"
        )
    if os.getpid() not in _owed:
        _ask(descriptor, "init pmi_version=1 pmi_subversion=1", deadline)
        _owed[os.getpid()] = descriptor
        atexit.register(finalize)
    store = _ask(descriptor, "get_my_kvsname", deadline, "kvsname")
    if value is not None:
        _ask(descriptor, f"put kvsname={store} key={key} value={value}", deadline)
    try:
        _ask(descriptor, "barrier_in", deadline)
    except TimeoutError:
        del _owed[os.getpid()]  # Leaving without a word makes Hydra stop the ranks that never came.
        raise
    return _ask(descriptor, f"get kvsname={store} key={key}", deadline, "value")


def finalize() -> None:
    descriptor = _owed.pop(os.getpid(), None)
    if descriptor is not None and not _mpi_started() and _is_socket(descriptor):
        with contextlib.suppress(OSError):  # The launcher may have gone first.
            _ask(descriptor, "finalize", time.monotonic() + 5)


def _ask(descriptor: int, request: str, deadline: float, field: str = "cmd") -> str:
    os.write(descriptor, f"cmd={request}\n".encode())
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    reply = b""
    while not reply.endswith(b"\n"):
        if not poll.poll(min(max(deadline - time.monotonic(), 0), 1e6) * 1000):
            raise TimeoutError
        if not (data := os.read(descriptor, 4096)):
            raise ConnectionError("it closed the PMI connection")
        reply += data
    words = reply.decode(errors="replace").split()
    fields = dict(word.partition("=")[::2] for word in words)
    if fields.get("rc", "0") != "0" or field not in fields:
        raise ConnectionError(f"it answered {request.split()[0]} with {' '.join(words)!r}")
    return fields[field]


def _is_socket(descriptor: int) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except (OSError, OverflowError):
        return False


def _mpi_started() -> bool:
    for path in proc.libraries("self", "libmpi"):
        import ctypes

        with contextlib.suppress(OSError, AttributeError):
            started = ctypes.c_int()
            ctypes.CDLL(path).MPI_Initialized(ctypes.byref(started))
            if started.value:
                return True
    return False
