"""Begins the job of one `spawn`, and hands each rank its call."""

import contextlib
import functools
import multiprocessing
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing import connection, reduction
from typing import Any

from rankrun._driver.api import JobSpec, Observer, RankPool
from rankrun._launcher import packing
from rankrun._launcher.call_pickler import PicklingRules
from rankrun._launcher.calls import plan_for
from rankrun._launcher.script import guarded_script
from rankrun._model.options import Options
from rankrun._model.program import Program
from rankrun._observers.meeting.driver import MEETINGS
from rankrun._observers.standard import standard_observers
from rankrun._plan import preloading
from rankrun._plan.options import checked
from rankrun._rank import top_level
from rankrun.compat._spawn import rank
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
    plan, pool, script = plan_for(options), _pool_of(os.getpid()), guarded_script(whole=True)
    pool.prestart(options, plan)
    from rankrun.compat._spawn import context  # with torch, which registers how tensors are shared

    # What the top level defines goes by name, and keeps the values that it has there.
    rules = PicklingRules(
        options, script, script.shared_names() if script else frozenset(), spawning.reducers()
    )
    header = top_level.header(script)

    def pickled() -> tuple[packing.PickledCall, list[int]]:
        with spawning.as_for_a_child() as fds:
            return packing.pickle_call((fn, args, {}), rules), fds

    ready = [pickled()]  # so that what cannot be pickled starts nothing
    preload = preloading.for_function(header, b"", ["torch", *ready[0][0].modules], options, group=False)
    preload = preload and preload._replace(judges_variables=True)  # callers set a new MASTER_PORT each time
    family = Family(count)
    # These ranks have no variables to meet by, and may be a part of a larger world.
    observers = [one for one in standard_observers() if one is not MEETINGS]
    spec = JobSpec(
        Program.entry(f"{rank.__name__}:serve"),
        options,
        plan,
        preloading.for_own_entry(preload, rank.__name__),
        [*observers, Observer(family.observe)],
        keep_template=True,
        as_children=True,
        may_stop=family.may_stop,
    )
    job = family.job = pool.start(spec)
    try:
        _families.add(family)
        for _ in range(count):
            if not (event := job.next()):
                context.raise_unless_ok(job.wait())
            assert event
            assert isinstance(event.body, rank.AwaitsCall)
            family.children[event.rank].pid = event.body.pid
            call, fds = ready.pop() if ready else pickled()
            lineage = spawning.lineage_of(processes[event.rank], method)
            _hand_over(event.body.address, lineage, fds, header + call.data)
        for process, child in zip(processes, family.children, strict=True):
            spawning.adopt(process, child)
        family.is_joined = joins
        job.tell(rank.AllHaveCalls())
        return context.RankContext(processes, family)
    except BaseException as error:
        job.unwind(error)
        raise


def _hand_over(address: str, lineage: spawning.Lineage, fds: list[int], payload: bytes) -> None:
    key = multiprocessing.current_process().authkey
    # If the rank has died, the job's verdict says how.
    with contextlib.suppress(ConnectionError, EOFError), connection.Client(address, "AF_UNIX", key) as line:
        line.send((lineage, sys.argv, len(fds)))
        for fd in fds:
            reduction.send_handle(line, fd, 0)
        line.send_bytes(payload)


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
