"""Speaks to PMIx, the store that Open MPI serves, through the launcher's own library.

Open MPI fails a process that connected and exits without PMIx_Finalize, and MPI_Init fails after that call.
So it is made only at exit. The library counts these calls, so MPI's own pair is not disturbed.
"""

import atexit
import ctypes
import os
import threading
from ctypes import POINTER, byref, c_char, c_char_p, c_size_t, c_uint8, c_uint16, c_uint32

from rankrun._base import proc

_BOOL, _STRING = 1, 3
_SCOPE_GLOBAL = 3
_NO_ITEMS = (None, c_size_t(0))
# An entry for each PMIx_Init that is owed a PMIx_Finalize, by process: a forked child owes nothing.
_owed: dict[int, list[ctypes.CDLL]] = {}


class _ProcessName(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class _Data(ctypes.Union):
    _fields_ = (("flag", ctypes.c_bool), ("string", c_char_p), ("largest", c_char * 24))


class _Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", _Data))


class _Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


def share(key: str, value: str | None, timeout: float) -> str:
    """Stores `value` if there is one, waits for all ranks, and returns what rank 0 has under `key`."""
    library = _load()
    outcome: list[str | Exception] = []

    def work() -> None:
        try:
            outcome.append(_share(library, key.encode(), value))
        except Exception as error:
            outcome.append(error)

    # The calls block, deaf to signals, and not every server honours a time limit.
    thread = threading.Thread(target=work, name="rankrun-pmix", daemon=True)
    thread.start()
    thread.join(min(timeout, threading.TIMEOUT_MAX))
    if not outcome:
        raise TimeoutError
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _load() -> ctypes.CDLL:
    # The launcher's copy is the one sure to match it, and need not be on the library path.
    paths = proc.libraries("self", "libpmix.so") or proc.libraries(os.getppid(), "libpmix.so")
    return ctypes.CDLL(paths[0] if paths else "libpmix.so.2")


def _share(library: ctypes.CDLL, key: bytes, value: str | None) -> str:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, name)(*arguments):
            library.PMIx_Error_string.restype = c_char_p
            raise ConnectionError(f"{name} failed with {library.PMIx_Error_string(status).decode()}")

    process = _ProcessName()
    call("PMIx_Init", byref(process), *_NO_ITEMS)
    if value is not None:
        call("PMIx_Put", c_uint8(_SCOPE_GLOBAL), key, byref(_Value(_STRING, _Data(string=value.encode()))))
    call("PMIx_Commit")
    collect = _Info(b"pmix.collect", 0, _Value(_BOOL, _Data(flag=True)))
    call("PMIx_Fence", *_NO_ITEMS, byref(collect), c_size_t(1))
    _owed.setdefault(os.getpid(), []).append(library)
    atexit.register(finalize)
    process.rank = 0
    found = POINTER(_Value)()
    call("PMIx_Get", byref(process), key, *_NO_ITEMS, byref(found))
    if found.contents.type != _STRING:
        raise ConnectionError("PMIx_Get gave something other than a string")
    return str(found.contents.data.string.decode())


def finalize() -> None:
    for library in _owed.pop(os.getpid(), []):
        library.PMIx_Finalize(*_NO_ITEMS)
