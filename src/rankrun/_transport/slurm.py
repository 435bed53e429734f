"""Starts the agents as the tasks of a Slurm step, each with all that the job holds on its node."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import partial

from rankrun._environ import slurm, slurm_gpus
from rankrun._transport import bootstrap
from rankrun._transport.base import AgentRequest, Transport
from rankrun._transport.container import pyxis
from rankrun._transport.dial_back import DialBack, Launch, host_file

LONGEST_LIST = 100_000  # Linux refuses to pass an argument of 128 KiB

# srun takes these for options. They describe the ranks, and would give an agent one rank's share.
_PER_RANK = re.compile(
    r"(SLURM|SRUN)_(N?TASKS|NPROCS|NNODES|JOB_NUM_NODES|CPUS_PER_|GPUS($|_PER_|_HET_|_PACK_)|TRES_"
    r"|DISTRIBUTION|CPU_BIND|GPU_BIND|MEM_BIND|HINT|EXACT|EXCLUSIVE|HOSTFILE|OUTPUT|ERROR|LABELIO)"
)
# The agents' step has its own, and a task of srun would have the job's.
_OF_THE_JOB = re.compile(r"SLURM_(JOB_NAME|JOB_NODELIST|NODELIST|JOB_ID|JOBID)$")
_STEP = (
    "--job-name=rankrun",
    "--distribution=arbitrary",  # task N runs on host N of the list
    "--overcommit",
    "--export=ALL",
    "--input=none",
    "--chdir=/",
    # One node's loss is the driver's to judge.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
)


def transport(request: AgentRequest) -> Transport:
    cure = "Check that the nodes are in the job's allocation, and up (sinfo)."
    if by_pyxis := pyxis.is_used(request.launcher[0], request.options):
        cure = f"{pyxis.CURE} {cure}"
    return DialBack(request, partial(_launches, by_pyxis), cure=cure, noise="lacks support for cpu binding")


def _launches(by_pyxis: bool, request: AgentRequest, ticket: dict[str, str]) -> Iterator[Launch]:
    env, flags = dict(os.environ), list(_STEP)
    if "SLURM_JOB_ID" in env:
        env = {name: value for name, value in env.items() if not _PER_RANK.match(name)}
        flags += ["--overlap", "--whole"]
    if not request.options.mpi_ranks:
        flags += ["--mpi=none", "--cpu-bind=none"]
    if by_pyxis:
        env, flags = pyxis.environment(env), flags + pyxis.flags(request.options)
    srun, *users_flags = request.launcher  # which come last, and so win
    agent = bootstrap.dialling_back(request.options, "$1", in_image=by_pyxis)
    for nodes, share, job in _steps(request):
        placement = [f"--ntasks={len(nodes)}", f"--nodelist={_node_list(request, nodes)}", *share]
        task = ["/bin/sh", "-c", f'shift "$SLURM_PROCID"; {_restoring(job)}; {agent}', "sh", *map(str, nodes)]
        yield Launch(nodes, [srun, *flags, *placement, *users_flags, *task], env | ticket)


def _node_list(request: AgentRequest, nodes: list[int]) -> str:
    """Lists the nodes' hosts, in a file if need be: srun takes a list that has a slash for a file's name."""
    hosts = [request.hosts[node] for node in nodes]
    listed = ",".join(hosts)
    return listed if len(listed) <= LONGEST_LIST else host_file(request, hosts)


def _steps(request: AgentRequest) -> Iterator[tuple[list[int], list[str], Mapping[str, str]]]:
    """Yields each step's nodes, the options that ask for their share, and the job's variables for them."""
    everyone = list(range(len(request.hosts)))
    components = slurm.components(os.environ)
    if not components:
        yield from ((nodes, gpus, os.environ) for nodes, gpus in _by_gpus(request, everyone, os.environ))
        return
    hosts_of = [slurm.hosts_in(component, "SLURM_JOB_NODELIST") for component in components]
    group_of = {host: group for group, hosts in enumerate(hosts_of) for host in hosts}
    listed = ",".join(component["SLURM_JOB_NODELIST"] for component in components)
    whole = {
        **{name: value for name, value in os.environ.items() if "_HET_GROUP_" in name},
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), listed),
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), os.environ["SLURM_JOB_ID"]),
        "SLURM_JOB_NUM_NODES": str(len(group_of)),
    }
    for group, component in enumerate(components):
        if own := [node for node in everyone if group_of.get(request.hosts[node], 0) == group]:
            for nodes, gpus in _by_gpus(request, own, component):
                yield nodes, [f"--het-group={group}", *gpus], component | whole


def _by_gpus(
    request: AgentRequest, nodes: list[int], job: Mapping[str, str]
) -> list[tuple[list[int], list[str]]]:
    """Splits nodes into steps that ask for all their GPUs.

    If the job asked for GPUs by the task or in all, a plain step of one task a node would get only some.
    """
    counted = "SLURM_GPUS" in job or slurm_gpus.per_task(job)
    if not counted or "SLURM_JOB_ID" not in job or request.options.mpi_ranks:
        return [(nodes, [])]
    gpus = slurm_gpus.by_host(job["SLURM_JOB_ID"])
    if len(counts := set(gpus.values())) == 1:
        return [(nodes, [f"--gres=gpu:{count}" for count in counts if count])]
    # No step may ask for more GPUs a node than the job's poorest node has, but it may for more in all.
    return [([node], [f"--gpus={gpus.get(request.hosts[node], 0)}"]) for node in nodes]


def _restoring(job: Mapping[str, str]) -> str:
    """Writes shell text that gives an agent the job's variables back, in place of those of its own step."""
    settings = [
        f"export {name}={shlex.quote(value)}"
        for name, value in job.items()
        if "SLURM_JOB_ID" in job and name.isidentifier() and "_BIND" not in name
        if _PER_RANK.match(name) or _OF_THE_JOB.match(name)
    ]
    return "; ".join(["unset SLURM_OVERCOMMIT", *settings])
