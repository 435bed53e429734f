"""The options of a job, which the command line, Launcher and the test plugin share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

COUNTED_BY_NODE = ("gpu", "xpu", "cpu", "auto")


class Options(NamedTuple):
    """Each is named after its flag. None leaves the choice to rankrun."""

    # Which rank runs where
    n: int | None = None
    nproc_per_node: int | str | None = None
    hosts: str | Sequence[str] | None = None
    hostfile: str | None = None
    via: str | None = None
    cmd: str | None = None
    mpi_ranks: bool = False
    python: str | None = None
    # Joining other nodes, in torchrun's words
    standalone: bool = False
    nnodes: int | str | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: str | None = None
    # Limits, in seconds
    timeout: float | None = None
    grace: float | None = None
    shutdown_timeout: float | None = None  # the grace after a signal, and not after a failure
    start_timeout: float | None = None
    node_timeout: float = 20.0
    hang_timeout: float | None = None
    on_deadlock: str = "stop"
    max_restarts: int = 0
    leftovers: str = "keep"
    # What the ranks start with
    env: Mapping[str, str] | None = None
    clean_env: bool = False
    envfile: str | None = None
    framework: str = "torch"
    preload: Sequence[str] = ()
    cold: bool = False
    keep_warm: float | None = None
    # Where their output goes
    log_dir: str | None = None
    label: bool | None = None
    # Not a flag: SIGUSR1 is the warning that rankrun submit asked for, and must kill nothing.
    submitted: bool = False

    @property
    def grace_after_failure(self) -> float:
        return 30.0 if self.grace is None else self.grace

    @property
    def grace_after_signal(self) -> float:
        return next(seconds for seconds in (self.shutdown_timeout, self.grace, 30.0) if seconds is not None)


def flag(name: str) -> str:
    return "-n" if name == "n" else "--" + name.replace("_", "-")
