"""Says why the other nodes may never come, from how this rankrun was started. It contacts nobody."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from rankrun._base.errors import UsageError
from rankrun._environ import network, slurm
from rankrun._environ.job_variables import first_set
from rankrun._model.plan import Plan

_BY_ITSELF = "or leave out --nnodes and the address, and rankrun takes both from Slurm."


class Advice(NamedTuple):
    text: str = ""
    is_certain: bool = False  # so waiting is of no use


def why_nobody_comes(plan: Plan, env: Mapping[str, str], *, is_alone: bool) -> Advice:
    """`is_alone` if it has heard from no other node."""
    rendezvous, here = plan.rendezvous, os.uname().nodename
    assert rendezvous
    host = rendezvous.host or ""
    if not rendezvous.reopens:  # a launcher has started them all, and has told them where to meet
        return Advice()
    is_loopback = host == "localhost" or network.is_loopback(host)
    step, hosts = _step(env), _allocated(env)
    if step and is_loopback and len(step.hosts) > 1 and step.tasks[step.node_index] < plan.most:
        flag = "--rdzv-endpoint" if rendezvous.node_rank is None else "--master-addr"
        return Advice(
            f"The nodes were told to meet at {host}, which on each of srun's {len(step.hosts)} nodes is that "
            f"node itself. Name {step.hosts[0]} in {flag}, {_BY_ITSELF}",
            is_certain=bool(own_step(env)) and step.tasks[step.node_index] < plan.least <= sum(step.tasks),
        )
    if not is_alone:
        return Advice()
    if 0 < len(hosts) < plan.least:
        return Advice(
            f"--nnodes asks for {plan.least} nodes, and the Slurm job has {len(hosts)}. "
            "Unless the others are started elsewhere, make the two numbers equal."
        )
    if step and sum(step.tasks) < plan.least:
        return Advice(
            f"--nnodes asks for {plan.least} nodes, and this srun has started {sum(step.tasks)}. "
            "Unless another starts the rest, give it one task on each node."
        )
    if not step and len(hosts) > 1:
        return Advice(
            f"srun has not started this rankrun, so it runs only on {here}. "
            f"Unless something else starts the other nodes, put srun before the command, {_BY_ITSELF}"
        )
    if is_loopback:
        return Advice(
            f"Only nodes on {here} can meet at {host}. For other machines, give one's name instead."
        )
    if rendezvous.node_rank and host.partition(".")[0] == here.partition(".")[0]:
        return Advice("That is this machine, so one node here needs --node-rank 0.")
    return Advice()


def own_step(env: Mapping[str, str]) -> str:
    """Names the step of which this very process is a task, if any. When it ends, its task has ended."""
    step = _step(env) if env.get("SLURM_TASK_PID") == str(os.getpid()) else None
    return f"{step.job_id}.{step.step_id}" if step else ""


def tasks_in_step(env: Mapping[str, str]) -> int:
    step = _step(env)
    return sum(step.tasks) if step else 0


def on_node_ranks(env: Mapping[str, str]) -> str:
    """Gives the cure for two nodes with one node rank."""
    cure = "Give each node its own --node-rank."
    if not _step(env):
        return cure
    return (
        f"{cure} A batch script fills in $SLURM_NODEID once, before srun runs: write "
        "srun bash -c 'rankrun --node-rank $SLURM_NODEID ...', or use --rdzv-backend c10d."
    )


def _step(env: Mapping[str, str]) -> slurm.SlurmStep | None:
    try:
        return slurm.step(env)
    except UsageError:  # with torchrun's flags a job does not depend on Slurm's variables
        return None


def _allocated(env: Mapping[str, str]) -> list[str]:
    name = first_set(env, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    try:
        return slurm.hosts_in(env, name) if name else []
    except UsageError:
        return []
