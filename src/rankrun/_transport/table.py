"""Lists the transports: one row for each value of --via, with all that the rest of rankrun asks about it.

No other code compares a transport's name. Each row has a file of its name in this folder, which is imported
only when a job uses it, since every job reads this table.
"""

from typing import Literal, NamedTuple

from rankrun._model.plan import Plan

FETCH_WAIT = 3600.0


class Traits(NamedTuple):
    # Where the nodes may come from, of which the plan takes the first that is at hand:
    # hosts       --hosts or --hostfile
    # allocation  the Slurm job around this process
    # here        this machine
    # queue       a scheduler picks them, so only a node's agent knows its name
    nodes_from: tuple[Literal["hosts", "allocation", "here", "queue"], ...] = ("hosts",)
    launcher: str = ""  # the command that --cmd replaces
    start_limit: float = 120.0  # seconds for the agents to come, unless --start-timeout is given
    is_local: bool = False  # the agent is this process's child, with its files, variables and input
    # The scheduler's job that the agents are in, whose end ends what the ranks leave running:
    # none, the driver's if that is in one, or one of their own.
    scheduler_job: Literal["none", "driver's", "own"] = "none"
    # The agents are srun's tasks. They get the driver's variables from it, and ranks follow its distribution.
    is_slurm_step: bool = False
    starts_mpi_tasks: bool = False  # so --mpi-ranks can make each rank one
    keeps_warm: bool = True  # agents can wait for the next command, and keep nothing from other jobs
    forwards_variables: bool = True  # else only those of --env leave this machine
    runs_image: bool = False  # it starts the agents in --image by itself, and takes --pod-template
    fetch_wait: float = 0.0  # seconds after which a node is gone with its unfetched files; 0 for never

    @property
    def needs_cmd(self) -> bool:
        return not (self.is_local or self.launcher)

    @property
    def agent_names_host(self) -> bool:
        return "queue" in self.nodes_from


TRANSPORTS = {
    "local": Traits(nodes_from=("here",), is_local=True, scheduler_job="driver's"),
    "ssh": Traits(launcher="ssh"),
    "slurm": Traits(
        nodes_from=("hosts", "allocation"),
        launcher="srun",
        start_limit=600.0,
        scheduler_job="driver's",
        is_slurm_step=True,
        starts_mpi_tasks=True,
    ),
    "mpi": Traits(
        nodes_from=("hosts", "allocation", "here"),
        launcher="mpirun",
        scheduler_job="driver's",
        starts_mpi_tasks=True,
        keeps_warm=False,
    ),
    "queue": Traits(nodes_from=("queue",), start_limit=86400.0, scheduler_job="own", keeps_warm=False),
    "kubernetes": Traits(
        nodes_from=("queue",),
        launcher="kubectl",
        start_limit=86400.0,
        scheduler_job="own",
        forwards_variables=False,
        runs_image=True,
        fetch_wait=FETCH_WAIT,
    ),
}

# What the plan takes without --via.
FOR_THIS_MACHINE, FOR_HOSTS, FOR_ALLOCATION, FOR_MPI_RANKS = "local", "ssh", "slurm", "mpi"


def traits_of(plan: Plan) -> Traits:
    return TRANSPORTS[plan.via]


def is_all_local(plan: Plan) -> bool:
    """Says whether the whole job is on this machine. A node that joins others has a local agent too."""
    return traits_of(plan).is_local and not plan.rendezvous


def in_words(names: list[str]) -> str:
    """Lists choices for a message: "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
