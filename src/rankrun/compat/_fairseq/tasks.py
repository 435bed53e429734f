"""Finds this process's place under a launcher, by fairseq's rules.

`_environ` reads the variables. What fairseq's programs count on, and `_environ` does otherwise, is here: a
fixed order of launchers in place of the innermost, and Slurm's variables without those of the step.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rankrun._environ import slurm
from rankrun._environ.job_variables import first_set, number, show
from rankrun._environ.launchers import CONVENTIONS
from rankrun._environ.placement import Placement, placement_from
from rankrun.compat._fairseq.fields import Mismatch

_MPI = ("openmpi", "mvapich", "mpich")


class Task(NamedTuple):
    launcher: str  # torchrun, mpi or slurm
    rank: int
    size: int
    local_rank: int | None
    node_count: int | None = None
    host: str | None = None  # rank 0's
    port: int | None = None  # that the launcher's other tasks will arrive at too


def launched(env: Mapping[str, str]) -> Task | None:
    """Gives this process's task, if it is one. torchrun counts first, then an mpirun, then Slurm."""
    stated = env.get("RANK") and env.get("WORLD_SIZE")
    if stated and env.get("MASTER_ADDR") and env.get("MASTER_PORT"):
        return _from_torchrun(env)
    if place := under_mpi(env):
        return Task("mpi", place.rank, place.world_size, place.local_rank, place.node_count)
    return _from_slurm(env) or (_from_torchrun(env) if stated else None)


def under_mpi(env: Mapping[str, str]) -> Placement | None:
    """Gives the place that an mpirun's variables state, whatever other launchers have set."""
    for row in CONVENTIONS:
        if row.launcher in _MPI and all(env.get(name) for name in (row.rank, *row.marks)):
            own = _only(env, row.rank, row.world_size, row.local_rank, row.local_size, row.node_count)
            if row.launcher == "openmpi" and row.world_size not in own and env.get("OMPI_UNIVERSE_SIZE"):
                own[row.world_size] = env["OMPI_UNIVERSE_SIZE"]  # it counts slots, so it comes last
            return placement_from(own)
    return None


def _only(env: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: env[name] for name in names if env.get(name)}


def _from_torchrun(env: Mapping[str, str]) -> Task:
    # To fairseq LOCAL_RANK is a GPU's index, which may exceed the world's size.
    place = placement_from(_only(env, "RANK", "WORLD_SIZE"))
    local_rank = number(env, "LOCAL_RANK") if env.get("LOCAL_RANK") else None
    return Task("torchrun", place.rank, place.world_size, local_rank)


def _from_slurm(env: Mapping[str, str]) -> Task | None:
    if env.get("SLURM_STEP_TASKS_PER_NODE") and (step := slurm.step(env)):
        place = step.rank, sum(step.tasks), step.local_rank, len(step.hosts)
        return Task("slurm", *place, step.master_host, step.master_port)
    # A wrapper, such as a container's, may pass on only the variables that fairseq reads.
    nodes = first_set(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
    who = first_set(env, "SLURM_PROCID", "SLURM_NODEID")
    if not nodes or not who or _is_script(env):
        return None
    hosts = slurm.hosts_in(env, nodes)
    count_name = first_set(env, "SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    count = number(env, count_name, 1) if count_name else len(hosts)
    total = first_set(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    each = number(env, "SLURM_NTASKS_PER_NODE", 1) if env.get("SLURM_NTASKS_PER_NODE") else 1
    size = number(env, total, 1) if total else count * each
    if total and size % count:
        raise Mismatch(
            f"{show(env, total)} does not divide among {count} nodes. Pass on all SLURM_ variables."
        )
    if size == count and env.get("SLURM_NODEID"):
        who = "SLURM_NODEID"
    if (rank := number(env, who)) >= size:
        raise Mismatch(f"{show(env, who)} is not one of {size} tasks. Pass on all SLURM_ variables.")
    local = number(env, "SLURM_LOCALID") if env.get("SLURM_LOCALID") else rank % (size // count)
    return Task("slurm", rank, size, local, count, hosts[0], _job_port(env))


def _is_script(env: Mapping[str, str]) -> bool:
    """Tells an sbatch script or an salloc shell, which is one process whatever SLURM_NTASKS says."""
    if first_set(env, "SLURM_STEP_ID", "SLURM_STEPID"):
        return not slurm.in_step(env)
    return not env.get("SLURM_STEP_NODELIST") and "SLURM_TASKS_PER_NODE" in env


def _job_port(env: Mapping[str, str]) -> int:
    job, step = (first_set(env, name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return slurm.port_of_step(env, number(env, job) if job else 0, number(env, step) if step else 0)
