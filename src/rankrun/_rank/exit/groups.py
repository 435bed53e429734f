"""Brings torch's groups, threads and GPUs to a state in which a rank can end. Nothing here imports torch."""

import ctypes
import gc
import signal
import sys
import weakref
from typing import Any

from rankrun._base import kernel
from rankrun._rank import threads
from rankrun._rank.exit import finalizers

_WORKER = "pt_gloo_runloop"
_SET_TERMINATE = "_ZSt13set_terminatePFvvE"  # std::set_terminate
_WAKE_EVERY = 10  # seconds

made_here: weakref.WeakSet[Any] = weakref.WeakSet()  # groups that the program left to rankrun to start


def finish_gpu_work() -> None:
    """A kernel or a collective is only queued when its call returns, and an exit would drop it."""
    if not _uses_gpus():
        return
    torch = sys.modules["torch"]
    for device in range(torch.cuda.device_count()):
        if torch._C._cuda_hasPrimaryContext(device):  # to ask of any other would take memory there
            torch.cuda.synchronize(device)
    if made_here and torch.distributed.group.WORLD in made_here:
        finalizers.never_free(all_groups())  # a peer may still be connecting to one of gloo's
        torch.distributed.destroy_process_group()


def has_operations_under_way() -> bool:
    """Whether one of gloo's threads is at work, as for a collective that the program did not wait for."""
    return any(one.switches and one.state in (threads.TIMED, threads.RUNNING) for one in _workers() or ())


def all_groups() -> list[Any]:
    """Also those that were destroyed: they stay connected while a model, for one, refers to them."""
    kind = getattr(sys.modules.get("torch._C._distributed_c10d"), "ProcessGroup", None)
    if kind is None:
        return []
    gc.unfreeze()
    everything = gc.get_referents(*gc.get_objects())
    kinds = {one for one in set(map(type, everything)) if kind in type.mro(one)}
    return list({id(item): item for item in everything if type(item) in kinds}.values())


def allow_finalization(*, keep_groups: bool, failed: bool) -> None:
    """Avert the abort and the deadlock that a thread in torch's code can cause while Python finalizes."""
    if "torch._C" not in sys.modules:
        return
    restless = _may_want_the_gil()
    if restless:
        _let_aborting_threads_sleep()
    # A group's destructor waits for its threads, and NCCL's for the GPU.
    if keep_groups or restless or (failed and _uses_gpus()):
        finalizers.never_free(all_groups())


def _uses_gpus() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def _workers() -> list[threads.Thread] | None:
    """None where the kernel does not tell."""
    try:
        return [thread for thread in threads.threads() if thread.name == _WORKER]
    except OSError:
        return None


def _may_want_the_gil() -> bool:
    workers = _workers()
    if workers is None or any(one.state != threads.PARKED for one in workers) or workers != _workers():
        return True
    modules = (str(frame.f_globals.get("__name__")) for frame in finalizers.frames_of_other_threads())
    return any(name.partition(".")[0] not in sys.stdlib_module_names for name in modules)


def _let_aborting_threads_sleep() -> None:
    """Python ends a thread that asks for the GIL too late, and C++ answers that with std::terminate.

    The handler sleeps until a signal comes, and then the process aborts after all. The timer's signal goes
    to the main thread, so a destructor that throws there still ends the rank as a crash.
    """
    libc = kernel.libc
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # or Python would restore the default as it finalizes
    libc.signal(signal.SIGALRM, libc.getpid)
    signal.setitimer(signal.ITIMER_REAL, _WAKE_EVERY, _WAKE_EVERY)
    ctypes.CDLL(sys.modules["torch._C"].__file__)[_SET_TERMINATE](libc.pause)
