"""Tells, from its Python frames, what each thread of a rank is in the middle of."""

import ctypes
import linecache
import os
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

from rankrun._base import kernel

_TORCH_ARGUMENTS = ("group", "src", "dst", "group_src", "group_dst", "tag")
_NEW_GROUP_ARGUMENTS = ("global_ranks_in_group", "group_name", "backend_str", "timeout")
_C10D = "torch.distributed.distributed_c10d"
_COMMUNICATORS = (
    "torch.distributed.",
    "paddle.distributed.",
    "horovod.",
    "jax.experimental.multihost_utils.",
)
_MPI_CALL = re.compile(
    r"\.(barrier|bcast|(?:all)?(?:reduce|gatherv?)|scatterv?|alltoallv?|s?send|recv)\(", re.I
)
# Their threads wake on their own, but only to show progress, to log or to fetch batches.
_BYSTANDERS = (
    "tqdm.",
    "rich.",
    "lightning.pytorch.callbacks.progress.",
    "pytorch_lightning.callbacks.progress.",
    "tensorboard.",
    "tensorboardX.",
    "wandb.",
    "torch.utils.data._utils.pin_memory.",
)

# Asking the interpreter to call sigemptyset on this shows when the main thread next runs Python code,
# without running any there. It is never freed, since the call may come at any time.
_unvisited = ctypes.create_string_buffer(128)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unvisited))


class Call(NamedTuple):
    """Plain data, since a frame that is kept keeps the program's objects alive."""

    kind: str  # c10d, torch, wait (a native method of that name), join, bystander, debugger, or nothing
    function: str  # the innermost
    variables: dict[str, Any]


def advanced() -> bool:
    """Whether the main thread has run Python code since the last call."""
    if _unvisited.raw[0]:
        return False
    _unvisited[0] = b"\1"
    if ctypes.pythonapi.Py_AddPendingCall(kernel.libc.sigemptyset, _unvisited) != 0:
        _unvisited[0] = b"\0"
    return True


def call_in(frame: FrameType) -> Call:
    module, function = _module(frame), frame.f_code.co_name
    if module == f"{_C10D}.":
        known = frame.f_locals
        wanted = _NEW_GROUP_ARGUMENTS if function == "_new_process_group_helper" else _TORCH_ARGUMENTS
        return Call("c10d", function, {name: known.get(name) for name in wanted})
    stack = _outwards(frame)
    modules = [name for name in map(_module, stack) if name.partition(".")[0] not in sys.stdlib_module_names]
    if modules and all(name.startswith(_BYSTANDERS) for name in modules):
        kind = "bystander"
    elif module == "rankrun._observers.debugger.prompt.":
        kind = "debugger"
    elif module.startswith("torch."):
        kind = "torch"
    elif module == "threading.":
        kind = "join" if {"join", "result", "_shutdown"} & {one.f_code.co_name for one in stack[:2]} else ""
    else:
        kind = "wait" if _last_loaded(frame) == "wait" else ""
    return Call(kind, function, {})


def communication_in(frame: FrameType) -> str:
    """The name of the call, in any framework that is known here. Good enough for a note, not for a proof."""
    if _module(frame) in (
        "rankrun._rank.store.",
        "rankrun._rank.store_host.",
        "rankrun._rank.group.backend.",
    ):
        return "init_process_group"
    if _module(frame).startswith(_COMMUNICATORS):
        calls = [one for one in _outwards(frame) if _module(one) == _module(frame)]
        public = [one.f_code.co_name for one in calls if not one.f_code.co_name.startswith("_")]
        return (public or ["a collective"])[-1]
    if "mpi4py.MPI" in sys.modules:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if found := _MPI_CALL.search(line):
            return found[1]
    return ""


def native_ids(main: int) -> dict[int, tuple[int, str]]:
    """The kernel's id and the name of each Python thread that has them."""
    known = getattr(sys.modules.get("threading"), "_active", {})
    named = {ident: (thread.native_id, thread.name) for ident, thread in list(known.items())}
    return {**named, main: (os.getpid(), "MainThread")}


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _outwards(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _last_loaded(frame: FrameType) -> object:
    """In a call without arguments, the name of the method. From bytecode, since there may be no source."""
    import dis  # torch has loaded it

    loaded = None
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if instruction.opname.startswith("LOAD_"):
            loaded = instruction.argval if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") else None
    return loaded
