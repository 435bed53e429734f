"""Tells, from its Python frames, what each thread of a rank is in the middle of."""

import linecache
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

from rankrun._observers.diagnosis.shims import gloo, python_threads
from rankrun._rank.shims import c10d
from rankrun._rank.stack import module_of, outwards

# Each name of a module here ends in a dot, and so stands for its submodules too.
_DEBUGGER = ("rankrun._observers.debugger.prompt.", "rankrun._observers.debugger.shims.rank_pdb.")
# A rank waits in these for its peers, on behalf of init_process_group.
_MEETING = (
    "rankrun._rank.store.",
    "rankrun._rank.store_host.",
    "rankrun._rank.shims.tcp_store.",
    "rankrun._rank.group.backend.",
)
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


class Call(NamedTuple):
    """What a thread is in. It is plain data, since a frame that is kept keeps the program's objects alive."""

    kind: str  # c10d, torch, wait (a native method of that name), join, bystander, debugger, or nothing
    function: str  # the innermost
    variables: dict[str, Any]


def call_in(frame: FrameType) -> Call:
    """Classifies a thread by its innermost frame, for the proof of a deadlock."""
    function = frame.f_code.co_name
    if module_of(frame) == c10d.MODULE:
        return Call("c10d", function, gloo.arguments_in(frame))
    outside = [
        one for one in outwards(frame) if module_of(one).partition(".")[0] not in sys.stdlib_module_names
    ]
    if outside and all(_is_in(one, _BYSTANDERS) for one in outside):
        kind = "bystander"
    elif _is_in(frame, _DEBUGGER):
        kind = "debugger"
    elif module_of(frame) == "threading":
        kind = "join" if python_threads.is_joining(frame) else ""
    elif python_threads.method_called(frame) == "wait":
        kind = "wait"
    else:
        kind = "torch" if _is_in(frame, ("torch.",)) else ""
    return Call(kind, function, {})


def communication_in(frame: FrameType) -> str:
    """Names the call that waits for peers, in any known framework. It serves for a note, not for a proof."""
    if _is_in(frame, _MEETING):
        return "init_process_group"
    if _is_in(frame, _COMMUNICATORS):
        calls = [one for one in outwards(frame) if module_of(one) == module_of(frame)]
        public = [one.f_code.co_name for one in calls if not one.f_code.co_name.startswith("_")]
        return (public or ["a collective"])[-1]
    if "mpi4py.MPI" in sys.modules:  # its methods are native, and have no frames
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if found := _MPI_CALL.search(line):
            return found[1]
    return ""


def _is_in(frame: FrameType, modules: tuple[str, ...]) -> bool:
    return f"{module_of(frame)}.".startswith(modules)
