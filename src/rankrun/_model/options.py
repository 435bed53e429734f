"""The options of a job, which the command line, Launcher and the test plugin share."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds, is_whole
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.plan import MAX_RANKS

VIAS = ("local", "ssh", "slurm", "mpi", "queue")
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


def checked(options: Options) -> Options:
    """The same options with paths and lists in their plain form. Raises UsageError for a bad value."""
    for name, lowest in (("n", 1), ("node_rank", 0), ("master_port", 0), ("max_restarts", 0)):
        _check_count(name, getattr(options, name), lowest)
    if options.nproc_per_node not in COUNTED_BY_NODE:
        _check_count("nproc_per_node", options.nproc_per_node, 1, ", or gpu, xpu, cpu or auto")
    for name in ("timeout", "start_timeout", "node_timeout", "hang_timeout", "keep_warm"):
        _check_seconds(name, getattr(options, name), zero=False)
    for name in ("grace", "shutdown_timeout"):
        _check_seconds(name, getattr(options, name), zero=True)
    _check_choice("via", options.via, (None, *VIAS))
    _check_choice("framework", options.framework, tuple(FRAMEWORKS))
    _check_choice("on_deadlock", options.on_deadlock, ("stop", "warn"))
    _check_choice("leftovers", options.leftovers, ("keep", "kill"))
    if (options.master_port or 0) > 65535:
        raise UsageError(f"--master-port must be at most 65535, not {options.master_port}.")
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the nodes. Give one of them.")
    preload = _modules(options.preload)
    if preload and options.cold:
        raise UsageError("--preload asks for a warm start, and --cold forbids one. Give one of them.")
    paths: dict[str, Any] = {
        name: os.fsdecode(value)
        for name in ("hostfile", "python", "envfile", "log_dir")
        if (value := getattr(options, name)) is not None
    }
    return options._replace(env=_variables(options.env or {}), preload=preload, **paths)


def flag(name: str) -> str:
    return "-n" if name == "n" else "--" + name.replace("_", "-")


def _check_count(name: str, value: object, lowest: int, otherwise: str = "") -> None:
    if value is not None and not (is_whole(value) and lowest <= value <= MAX_RANKS):
        raise UsageError(
            f"{flag(name)} must be a whole number from {lowest} to {MAX_RANKS:,}{otherwise}, not {value!r}."
        )


def _check_seconds(name: str, value: object, *, zero: bool) -> None:
    if value is not None and not is_seconds(value, zero=zero):
        raise UsageError(
            f"{flag(name)} must be a number of seconds, {'0 or more' if zero else 'above 0'}, not {value!r}."
        )


def _check_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise UsageError(f"{flag(name)} must be one of {', '.join(filter(None, choices))}, not {value!r}.")


def _modules(given: Sequence[str]) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given
    names = tuple(name.strip() for text in texts for name in str(text).split(",") if name.strip())
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(f"--preload takes module names such as torch,torch._dynamo, not {name!r}.")
    return names


def _variables(given: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise UsageError(f"env must map names to values, and is a {type(given).__name__}.")
    variables = {}
    for name, value in given.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise UsageError(f"{name!r} cannot name a variable. Write --env NAME=VALUE.")
        if not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
            raise UsageError(f"the value of the variable {name} must be text with no null character.")
        variables[name] = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    return variables
