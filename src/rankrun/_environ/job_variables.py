"""Sorts a job's environment variables, and reads them with errors that name the variable.

Some belong to one rank and some to one machine. Passed on to a nested job or another node, they would lie.
"""

from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._base.numbers import whole_number
from rankrun._base.text import shorten

_OF_A_RANK = frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME MASTER_ADDR MASTER_PORT
    WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE
    TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_USE_AGENT_STORE
    TORCHELASTIC_ERROR_FILE TORCHELASTIC_SIGNALS_TO_HANDLE
    RANKRUN_RUN_ID RANKRUN_INTERFACE RANKRUN_FRAMEWORK RANKRUN_CPUS RANKRUN_INJECT
    """.split()  # noqa: SIM905
)
# Where rankrun lays out an allocation it sets these for each rank. A nested job keeps them, as it does
# in any task of srun.
_SLURM_TASK = frozenset(
    "SLURM_" + name
    for name in """
    PROCID LOCALID NODEID GTIDS NTASKS NPROCS NNODES TASKS_PER_NODE NTASKS_PER_NODE DISTRIBUTION
    STEP_NUM_TASKS STEP_NUM_NODES STEP_TASKS_PER_NODE STEP_NODELIST
    """.split()  # noqa: SIM905
)
RANK_VARIABLES = _OF_A_RANK | _SLURM_TASK
FROZEN = "RANKRUN_FROZEN"  # in a submitted job, the folder whose sitecustomize gives it the frozen code
NEW_FOR_EACH_JOB = ("MASTER_PORT", "RANKRUN_RUN_ID", "TORCHELASTIC_RUN_ID")

# The device lists are kept because losing them would hand a job GPUs that it was not given.
_MINIMAL = frozenset(
    """
    PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ALL LC_CTYPE LD_LIBRARY_PATH
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES PYTHONNOUSERSITE
    """.split()  # noqa: SIM905
)

# These say where one machine has its programs, libraries and certificates.
_OF_AN_INSTALLATION = frozenset(
    """
    PATH LD_LIBRARY_PATH LD_PRELOAD LIBRARY_PATH CPATH PYTHONHOME VIRTUAL_ENV CUDA_HOME CUDA_PATH CC CXX
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
    """.split()  # noqa: SIM905
)

# What an MPI launcher tells one of its tasks.
_MPI_TASK = tuple(
    """
    PMI_ PMIX_ HYDI_ MPI_LOCAL MPIR_CVAR_CH3_INTERFACE_HOSTNAME MV2_COMM_WORLD_
    OMPI_COMM_WORLD_ OMPI_MCA_orte_ OMPI_MCA_ess OMPI_MCA_pmix OMPI_MCA_mpi_oversubscribe OMPI_UNIVERSE_SIZE
    OMPI_APP_CTX_ OMPI_NUM_APP_CTX OMPI_FIRST_RANKS OMPI_FILE_LOCATION OMPI_COMMAND OMPI_ARGV
    """.split()  # noqa: SIM905
)

# These describe a machine, a login or a scheduler's task, so each node keeps its own.
_OF_THE_MACHINE = frozenset(
    """
    HOME USER LOGNAME SHELL MAIL HOST HOSTNAME PWD OLDPWD SHLVL _ TMPDIR TMP TEMP
    DISPLAY WAYLAND_DISPLAY XAUTHORITY KRB5CCNAME TMUX TMUX_PANE STY
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK
    NVIDIA_VISIBLE_DEVICES JOB_ID NSLOTS NHOSTS PE_HOSTFILE RANKRUN_PROJECT
    """.split()  # noqa: SIM905
)
_MACHINE_PREFIXES = ("SSH_", "XDG_", "DBUS_", "SLURM", "SRUN_", "PBS_", "SGE_", "LSB_", *_MPI_TASK)


def environment_for(env: Mapping[str, str], *, is_local: bool, clean: bool) -> tuple[str, dict[str, str]]:
    """Returns how much of a node's own environment its ranks inherit, and which of `env` is laid over it."""
    given = minimal(env) if clean else without_outer_job(env)
    if is_local:
        return "none", given
    forwarded = {
        name: value
        for name, value in given.items()
        if name not in _OF_THE_MACHINE and not name.startswith(_MACHINE_PREFIXES)
    }
    return "minimal" if clean else "all", forwarded


def is_of_installation(name: str) -> bool:
    """Says whether the variable would mislead a node that has another Python than the driver's."""
    return name in _OF_AN_INSTALLATION or name.startswith(("CONDA_", "PYENV_"))


def beyond_srun(forwarded: Mapping[str, str], passed: Mapping[str, str]) -> dict[str, str]:
    """Picks those that did not reach an agent through srun, which was started with `passed`.

    The others stay as they arrived, since a container or a task prolog may have replaced them on purpose.
    The shell that starts the agent drops names that it cannot spell, and has a `node` of its own.
    """
    return {
        name: value
        for name, value in forwarded.items()
        if passed.get(name) != value or not (name.isascii() and name.isidentifier()) or name == "node"
    }


def of_mpi_task(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_MPI_TASK)}


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    """Names the variables that only one of them has, or that they have with different values."""
    return {name for name, _ in one.items() ^ other.items()}


def without_outer_job(env: Mapping[str, str]) -> dict[str, str]:
    """Drops what an enclosing job set for its own rank, so that jobs can nest."""
    chosen = env.get("RANKRUN_INTERFACE")
    return {
        name: value
        for name, value in env.items()
        if name not in _OF_A_RANK and not (name == "GLOO_SOCKET_IFNAME" and value == chosen)
    }


def interface_variables(interface: str) -> dict[str, str]:
    """Points gloo at an interface. NCCL finds its own, and a variable would overrule the site's nccl.conf."""
    return {"GLOO_SOCKET_IFNAME": interface, "RANKRUN_INTERFACE": interface}


def minimal(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name in _MINIMAL}


def show(env: Mapping[str, str], name: str) -> str:
    """Returns `NAME=value`, fit for one line of a message."""
    value = shorten(env.get(name, ""))
    return f"{name}={value if value.isprintable() else repr(value)}"


def first_set(env: Mapping[str, str], *names: str) -> str | None:
    """Returns the first of `names` that has a value. An empty one, as from `X=$UNSET`, does not count."""
    return next((name for name in names if env.get(name)), None)


def number(env: Mapping[str, str], name: str, lowest: int = 0, highest: int | None = None) -> int:
    value = whole_number(env.get(name, "").strip())
    if value is None or value < lowest or (highest is not None and value > highest):
        wanted = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise UsageError(f"{show(env, name)} must be a whole number {wanted}. Correct it or unset it.")
    return value


def contradiction(env: Mapping[str, str], why: str, *names: str) -> UsageError:
    listed = " and ".join(show(env, name) for name in names)
    return UsageError(
        f"{listed} contradict each other: {why}. "
        "Remove the setting that overrides the launcher's, or that is left over from another job."
    )
