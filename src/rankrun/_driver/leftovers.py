"""Sets the terms for what a successful job leaves running, and tells the user how to end that."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial

from rankrun._driver.context import JobContext
from rankrun._driver.link import Link
from rankrun._transport.table import traits_of
from rankrun._wire.messages import KeepLeftovers, LaterOutput, Left

_WAIT = 3.0
# Slurm, PBS, LSF, Grid Engine and Kubernetes end every process of a job when its command has ended.
_SCHEDULER_MARKS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "KUBERNETES_SERVICE_HOST")


def terms(context: JobContext) -> KeepLeftovers | None:
    if context.options.leftovers == "kill" or context.options.image:  # a container ends with its job
        return None
    wait = max(_WAIT, context.options.grace_after_failure) if _will_be_ended(context) else _WAIT
    return KeepLeftovers(context.run_id, wait, context.logs.mark)


def hand_over(context: JobContext, link: Link, ranks: Sequence[int], left: Left) -> None:
    """Gives the node's agent its ranks' logs, once all earlier output is in them."""
    link.suspend()  # its agent sends no more heartbeats
    context.logs.hand_over(ranks)
    context.logs.disk.when_done(partial(_announce, context, link, ranks, left))


def _announce(context: JobContext, link: Link, ranks: Sequence[int], left: Left) -> None:
    """Tells the user of the processes, and lets go of the node's agent, which stays with them."""
    link.send(LaterOutput([context.logs.path(rank) for rank in ranks]))
    link.close("its agent stayed with what the job left running")
    shell = context.agents.shell_on(link)
    is_here = bool(link.hello and link.hello.host == os.uname().nodename)
    if shell and not is_here:
        context.state_disk.do(partial(_list_here, context, link.host, shell, left))
    where = "" if is_here or shell else f" on {link.host}"
    ending = f"`rankrun stop {context.run_id}`{where} ends that"
    if _will_be_ended(context):
        ending = "That lasts only until the scheduler or container ends the job"
    output = f" Output: {left.folder}" if left.folder else ""
    context.note(f"left running on {link.host}: {left.names}. {ending}.{output}")


def _will_be_ended(context: JobContext) -> bool:
    in_a_job = any(name in context.environ for name in _SCHEDULER_MARKS) or os.getpid() == 1
    job = traits_of(context.plan).scheduler_job
    return job == "own" or (job == "driver's" and in_a_job)


def _list_here(context: JobContext, host: str, shell: Sequence[str], left: Left) -> None:
    """Registers them for `ps` and `stop` on this machine. A start time tells the agent from a later pid."""
    from rankrun._records import registry

    alive = f'[ "$(cut -d" " -f22 /proc/{int(left.pid)}/stat 2>/dev/null)" = {int(left.birth or 0)} ]'
    check = f"if {alive}; then echo running; fi"
    cancel = f"{alive} && kill {int(left.pid)}; while {alive}; do sleep 0.1; done"
    check_words, cancel_words = ([*shell, f"sh -c '{script}'"] for script in (check, cancel))
    with contextlib.suppress(OSError):
        registry.register(
            f"{context.run_id}-{host}",
            "leftovers",
            f"{left.names} on {host}",
            check=check_words,
            cancel=cancel_words,
            log_folder=left.folder,
        )
