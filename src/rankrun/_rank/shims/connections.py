"""Breaks a rank's connections to its peers, from any thread, so that whoever waits on them gets an error.

torch has no call for that: destroying a group closes nothing while anything refers to it, and gloo has no
abort. But gloo closes all of a group's connections when a receive times out, which is undocumented. This
also uses `ProcessGroup._get_backend` and the counters of NCCL's flight recorder, and knows by name the
functions in which ranks form a group. Nothing here imports torch.
"""

import ctypes
import json
import os
import socket
import struct
import sys
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any

from rankrun._base import kernel
from rankrun._rank import threads
from rankrun._rank.shims import c10d
from rankrun._rank.stack import outwards

APPLIES_TO = "torch 2.6 to 2.14"

UNUSED_TAG = 0x72616E00
_FORMING = (
    *("init_process_group", "_new_process_group_helper", "_store_based_barrier"),
    *("store_at", "agree_on_backend"),  # of rankrun.init()
)


def groups() -> list[Any]:
    world = getattr(sys.modules.get(c10d.MODULE), "_world", None)
    return list(world.pg_map) if world else []


def is_forming_a_group(innermost: FrameType | None) -> bool:
    return any(frame.f_code.co_name in _FORMING for frame in outwards(innermost))


def nccl_under_way() -> object:
    """Returns NCCL's counters if an operation is queued and has not ended, else None. It calls no CUDA."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace_json", None)
    counters = json.loads(dump(False, False)).get("pg_status", {}) if dump else {}
    pairs = [(one["last_enqueued_collective"], one["last_completed_collective"]) for one in counters.values()]
    return pairs if any(enqueued != completed for enqueued, completed in pairs) else None


def close_gloo() -> None:
    for group in groups():
        with suppress(Exception):  # it may lack that backend, or be broken already
            _close_gloo(group)


def close_store() -> None:
    """Shuts down this process's connections to the port that its main thread is waiting on, if it is."""
    port = threads.awaited_port(threads.main())
    name, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    for fd in map(int, os.listdir("/proc/self/fd") if port else ()):
        size.value = 128
        if not kernel.libc.getpeername(fd, name, ctypes.byref(size)):
            family, peers_port = struct.unpack("H", name.raw[:2])[0], int.from_bytes(name.raw[2:4], "big")
            if family in (socket.AF_INET, socket.AF_INET6) and peers_port == port:
                kernel.libc.shutdown(fd, int(socket.SHUT_RDWR))


def _close_gloo(group: Any) -> None:
    torch = sys.modules["torch"]
    backend = group._get_backend(torch.device("cpu"))
    if backend.name() != "gloo":
        return
    # Each interface has connections of its own, and the tag chooses among them.
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
    for tag in range(UNUSED_TAG, UNUSED_TAG + interfaces):
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
