"""Lists the variables that each launcher gives its ranks, and finds which launcher started this process."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rankrun._base.numbers import whole_number
from rankrun._environ import slurm
from rankrun._environ.ancestry import Ancestor


class Convention(NamedTuple):
    """Names one launcher's variable for each fact; empty where it has none."""

    launcher: str
    rank: str
    world_size: str
    local_rank: str = ""
    local_size: str = ""
    node_rank: str = ""
    node_count: str = ""
    marks: tuple[str, ...] = ()
    """Variables, besides the rank, that must be set for this to be the launcher."""
    applies: Callable[[Mapping[str, str]], bool] = lambda env: True
    daemons: tuple[str, ...] = ()
    """The processes that start its ranks, by the name in /proc, which is cut to 15 characters."""


_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")

# In the order that they usually nest, innermost first. A name that several launchers set comes after them.
CONVENTIONS = (
    Convention(
        "rankrun",
        *_TORCH,
        marks=("RANKRUN_RUN_ID",),
        applies=lambda env: env["RANKRUN_RUN_ID"] == env.get("TORCHELASTIC_RUN_ID"),
    ),
    Convention("torchrun", *_TORCH, marks=("TORCHELASTIC_RUN_ID",)),
    Convention(
        "deepspeed", *_TORCH[:3], "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", marks=("LOCAL_SIZE", "CROSS_RANK")
    ),
    Convention(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        node_count="OMPI_MCA_orte_num_nodes",
        daemons=("orted", "prted"),
    ),
    Convention(
        "mvapich",
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        daemons=("mpispawn",),
    ),
    Convention(
        "mpich",
        "PMI_RANK",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        marks=("MPI_LOCALRANKID",),
        daemons=("hydra_pmi_proxy",),
    ),
    Convention(
        "pals",
        "PALS_RANKID",
        "PMI_SIZE",
        "PALS_LOCAL_RANKID",
        "PALS_LOCAL_SIZE",
        "PALS_NODEID",
        daemons=("palsd",),
    ),
    Convention(
        "jsrun",
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        "JSM_NAMESPACE_LOCAL_RANK",
        "JSM_NAMESPACE_LOCAL_SIZE",
    ),
    Convention(
        "flux",
        "FLUX_TASK_RANK",
        "FLUX_JOB_SIZE",
        "FLUX_TASK_LOCAL_ID",
        node_count="FLUX_JOB_NNODES",
        daemons=("flux-shell",),
    ),
    Convention(
        "slurm",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        applies=slurm.in_step,
        daemons=("slurmstepd",),
    ),
    Convention("pmi", "PMI_RANK", "PMI_SIZE"),
    Convention("pmix", "PMIX_RANK", "WORLD_SIZE"),
    # Kubeflow's RANK counts pods, while its WORLD_SIZE may count the processes that torchrun would start.
    Convention("kubeflow", "PET_NODE_RANK", "PET_NNODES", marks=("PET_NNODES",)),
    Convention("env", *_TORCH, marks=("WORLD_SIZE",)),
    Convention(
        "pbs",
        "PBS_VNODENUM",
        "PBS_NP",
        local_size="PBS_NUM_PPN",
        node_rank="PBS_NODENUM",
        node_count="PBS_NUM_NODES",
        # The job script has these variables too, as task 1.
        applies=lambda env: env.get("PBS_TASKNUM") != "1",
    ),
    Convention("kubernetes", "JOB_COMPLETION_INDEX", "WORLD_SIZE", marks=("WORLD_SIZE",)),
    Convention("sagemaker", "SM_CURRENT_HOST", "SM_HOSTS", marks=("SM_HOSTS",)),
)


def innermost(env: Mapping[str, str], ancestors: Iterable[Ancestor]) -> Convention | None:
    """Finds the launcher nearest to a process with `env`.

    Variables are inherited, so torchrun inside srun and srun inside torchrun leave the same ones. The inner
    launcher is the one whose variables are the first to be missing on the way up through the ancestors.
    """
    found = [
        row
        for row in CONVENTIONS
        if all(env.get(name) for name in (row.rank, *row.marks)) and row.applies(env)
    ]
    if len({row.rank for row in found}) > 1:
        for ancestor in ancestors:
            if added := [row for row in found if _added_below(ancestor, row, env)]:
                # A daemon on another node has none of the variables that it was sent, the outer ones too.
                return next((row for row in added if ancestor.name in row.daemons), added[0])
    return found[0] if found else None


def told_node(row: Convention, env: Mapping[str, str], ancestors: Iterable[Ancestor]) -> int | None:
    """Finds the node's number under an mpirun, which has no variable for it.

    The ranks' numbers alone cannot tell nodes that were filled one by one from nodes filled in turns.
    """
    if row.launcher == "openmpi" and (nodes := _nodes_in_turns(row, env)):
        rank = whole_number(env.get(row.rank, ""))
        if rank is not None and str(rank // nodes) == env.get(row.local_rank):
            return rank % nodes
    for daemon in ancestors if row.launcher == "mpich" else ():
        if daemon.name in row.daemons:
            given = dict(itertools.pairwise(daemon.words)).get("--proxy-id", "")
            return whole_number(daemon.env.get("SLURM_NODEID", "") if given == "-1" else given)
    return None


def _nodes_in_turns(row: Convention, env: Mapping[str, str]) -> int | None:
    """Counts the nodes that Open MPI dealt the ranks to in turns. Returns None if it did not."""
    if env.get("OMPI_MCA_rmaps_base_mapping_policy", "").startswith("node"):
        return whole_number(env.get(row.node_count, ""))
    # Open MPI 5 has neither variable. Before any rank starts it makes a folder for each of this node's.
    job_folder, own = os.path.split(env.get("OMPI_FILE_LOCATION", ""))
    try:
        names = os.listdir(job_folder) if own == env[row.rank] else []
    except (OSError, ValueError):
        return None
    ranks = sorted(rank for rank in map(whole_number, names) if rank is not None)
    strides = {later - earlier for earlier, later in itertools.pairwise(ranks)}
    return strides.pop() if len(strides) == 1 and strides != {1} else None


def _added_below(ancestor: Ancestor, row: Convention, env: Mapping[str, str]) -> bool:
    return any(ancestor.env.get(name) != env[name] for name in (row.rank, *row.marks))
