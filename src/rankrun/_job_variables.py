"""Which environment variables belong to one rank of one job, and which a bare login needs."""

from collections.abc import Mapping

_RANK_VARIABLES = frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME MASTER_ADDR MASTER_PORT
    WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE
    TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_USE_AGENT_STORE
    TORCHELASTIC_ERROR_FILE TORCHELASTIC_SIGNALS_TO_HANDLE
    RANKRUN_RUN_ID RANKRUN_DEVICE RANKRUN_INTERFACE
    """.split()  # noqa: SIM905
)
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")

# The device lists are kept because losing them would hand a job GPUs that it was not given.
_MINIMAL = frozenset(
    """
    PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ALL LC_CTYPE LD_LIBRARY_PATH
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES
    """.split()  # noqa: SIM905
)


def is_rank_variable(name: str) -> bool:
    return name in _RANK_VARIABLES


def without_outer_job(env: Mapping[str, str]) -> dict[str, str]:
    """Drop what an enclosing job set for its own rank, so that jobs can nest."""
    chosen = env.get("RANKRUN_INTERFACE")
    return {
        name: value
        for name, value in env.items()
        if name not in _RANK_VARIABLES and not (name in _INTERFACE_VARIABLES and value == chosen)
    }


def interface_variables(interface: str, *, nccl: bool) -> dict[str, str]:
    names = _INTERFACE_VARIABLES if nccl else _INTERFACE_VARIABLES[:1]
    return dict.fromkeys((*names, "RANKRUN_INTERFACE"), interface)


def minimal(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name in _MINIMAL}
