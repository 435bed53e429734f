"""Brings torch's groups, threads and GPUs to a state in which a rank can end. Nothing here imports torch."""

import gc
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from rankrun._rank import threads
from rankrun._rank.exit import finalizers
from rankrun._rank.shims import c10d, torch_exit
from rankrun._rank.shims.python_exit import never_free
from rankrun._rank.stack import module_of

_SETTLING_TIME = 0.5

made_here: weakref.WeakSet[Any] = weakref.WeakSet()  # groups that the program left to rankrun to start


def finish_gpu_work() -> None:
    """Waits for this rank's GPUs, and shuts down a group that rankrun started.

    A kernel or a collective is only queued when its call returns, and an exit would drop it.
    """
    if not uses_gpus():
        return
    torch = sys.modules["torch"]
    for device in range(torch.cuda.device_count()):
        if torch_exit.has_used_gpu(device):  # to wait for any other would take memory there
            torch.cuda.synchronize(device)
    if made_here and torch.distributed.group.WORLD in made_here:
        never_free(_groups_among(_everything()))  # a peer may still be connecting to one of gloo's
        torch.distributed.destroy_process_group()


def let_workers_settle() -> None:
    """Lets those of gloo's threads go back to sleep that have just started, or just ended an operation.

    A group whose threads are awake is never freed, and would leave its store's file. And before 2.10 torch
    warns if one frees a tensor while the exit has a list of all objects.
    """
    end, before = time.monotonic() + _SETTLING_TIME, None
    while c10d.group_class() and (workers := _workers()) and time.monotonic() < end:
        states = {one.state for one in workers}
        if states == {threads.PARKED} or (threads.RUNNING not in states and workers == before):
            break
        if not threads.main().switches:  # this kernel shows all as running
            break
        before = workers
        time.sleep(0.0001)  # one may be waiting for the GIL


def has_operations_under_way() -> bool:
    """Whether one of gloo's threads is at work, as for a collective that the program did not wait for."""
    return any(one.switches and one.state in (threads.TIMED, threads.RUNNING) for one in _workers() or ())


def _everything() -> list[Any]:
    gc.unfreeze()
    return gc.get_objects()


def _groups_among(holders: list[Any]) -> list[Any]:
    """Finds each group, even a destroyed one, which stays connected while a model, say, refers to it."""
    kind = c10d.group_class()
    if kind is None:
        return []
    # The collector does not track a group itself, only what refers to one.
    everything = gc.get_referents(*holders)
    kinds = {one for one in set(map(type, everything)) if kind in type.mro(one)}
    return list({id(item): item for item in everything if type(item) in kinds}.values())


def allow_finalization(doomed: Callable[[], list[Any]] | None, *, keep_groups: bool, failed: bool) -> None:
    """Averts the abort and the deadlock that a thread in torch's code can cause while Python finalizes.

    `doomed` lists the objects that may be freed, unless that is all of them.
    """
    if not torch_exit.is_loaded():
        return
    restless = _may_want_the_gil()
    if restless:
        torch_exit.let_aborting_threads_sleep()
    # A group's destructor waits for its threads, and NCCL's for the GPU.
    if keep_groups or restless or (failed and uses_gpus()):
        never_free(_groups_among((doomed or _everything)()))


def uses_gpus() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def _workers() -> list[threads.Thread] | None:
    """Returns gloo's threads, or None where the kernel does not tell."""
    try:
        return [thread for thread in threads.threads() if thread.name == c10d.GLOO_WORKER]
    except OSError:
        return None


def _may_want_the_gil() -> bool:
    """Whether one of gloo's threads may be awake, or one of Python's is outside the standard library."""
    workers = _workers()
    if workers is None or any(one.state != threads.PARKED for one in workers) or workers != _workers():
        return True
    modules = map(module_of, finalizers.frames_of_other_threads())
    return any(name.partition(".")[0] not in sys.stdlib_module_names for name in modules)
