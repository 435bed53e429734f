"""Begins the job of one `spawn`, and hands each rank its call."""

import contextlib
import functools
import multiprocessing
import os
import weakref
from collections.abc import Callable
from typing import Any

from rankrun._base import kernel
from rankrun._driver.api import JobSpec, Observer, RankPool
from rankrun._launcher.calls import plan_for
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._observers.standard import standard_observers
from rankrun._plan import preloading
from rankrun._plan.options import checked
from rankrun.compat._spawn import handing, rank
from rankrun.compat._spawn.children import Family
from rankrun.compat._spawn.shims import spawning

_families: "weakref.WeakSet[Family]" = weakref.WeakSet()  # a running job holds its own


def start(
    fn: Callable[..., object], args: tuple[Any, ...], count: int, daemon: bool, method: str, *, joins: bool
) -> Any:
    """Returns the context, once the caller may close or drop whatever it has passed."""
    make: Any = multiprocessing.get_context(method)
    processes = [make.Process(daemon=daemon) for _ in range(count)]
    if multiprocessing.current_process().daemon:
        raise AssertionError("a daemonic process may not have children")
    options = checked(Options(count, standalone=True))
    plan, pool = plan_for(options), _pool_of(os.getpid())
    pool.prestart(options, plan, key := _inherited())
    from rankrun.compat._spawn import context  # with torch, which registers how tensors are shared

    call = handing.SpawnedCall((fn, args, {}), options)
    preload = preloading.for_function(call.header, b"", ["torch", *call.modules], options, group=False)
    preload = preload and preload._replace(judges_variables=True)  # callers set a new MASTER_PORT each time
    family = Family(count)
    children = family.children
    spec = JobSpec(
        Program.entry(f"{rank.__name__}:serve"),
        options,
        plan,
        preloading.for_own_entry(preload, rank.__name__),
        [*standard_observers(), Observer(family.observe)],
        keep_template=True,
        as_children=True,
        may_stop=family.may_stop,
    )
    job = family.job = pool.start(spec, key)
    try:
        _families.add(family)
        for _ in range(count):
            if not (event := job.next()):
                context.raise_unless_ok(job.wait())
            assert event
            assert isinstance(event.body, rank.AwaitsCall)
            children[event.rank].pid = event.body.pid
            # If the rank has died, the job's verdict says how.
            with contextlib.suppress(ConnectionError, EOFError), handing.dial(event.body.address) as line:
                call.send(line, spawning.lineage_of(processes[event.rank], method))
        for process, child in zip(processes, children, strict=True):
            spawning.adopt(process, child)
        family.is_joined = joins
        job.tell(rank.AllHaveCalls())
        return context.RankContext(processes, family)
    except BaseException as error:
        job.unwind(error)
        raise


def _inherited() -> str:
    """Describes what ranks get from their agent's start, so that a change of it takes another agent."""
    if not kernel.LINUX:
        return ""
    from rankrun._warm import settings

    now = settings.current()
    return str((now.cpus, now.limits, now.umask, os.nice(0)))


@functools.cache
def _pool_of(pid: int) -> RankPool:
    """Keeps the imports from call to call, until this process has joined its children at its exit."""
    pool = RankPool()

    def before_joining() -> None:
        for family in list(_families):
            family.before_exit()

    def after_joining() -> None:
        for family in list(_families):
            family.is_joined = True
            family.job.wait()  # for its output
        pool.close()

    spawning.at_exit(before_joining, after_joining)
    return pool


os.register_at_fork(after_in_child=_families.clear)
