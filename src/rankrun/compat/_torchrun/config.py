"""Defines LaunchConfig, and reads one, or torch's own, as settings."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._cli.flags import TORCHRUN
from rankrun.compat._torchrun.shims import logs_specs

_PYTHON_FLAGS = {"-m": "module", "-c": "c"}


@dataclass
class LaunchConfig:
    """Says how elastic_launch starts its ranks. It has the fields of torch's class, and needs no torch.

    Without `logs_specs`, the logs go to rankrun's own folder.
    """

    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    logs_specs: Any = None
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "etcd"
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    rdzv_timeout: int = -1
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: str | None = None
    metrics_cfg: dict[str, str] = field(default_factory=dict)
    local_addr: str | None = None
    event_log_handler: str = "null"
    numa_options: Any = None
    signals_to_handle: str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    duplicate_stdout_filters: list[str] | None = None
    duplicate_stderr_filters: list[str] | None = None
    virtual_local_rank: bool = False
    shutdown_timeout: int | None = None
    exit_barrier_timeout: float | None = None

    def __post_init__(self) -> None:
        given = {} if self.rdzv_timeout == -1 else {"timeout": self.rdzv_timeout}
        self.rdzv_configs = {"timeout": 900} | self.rdzv_configs | given
        if self.shutdown_timeout is None:
            self.shutdown_timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or 30)
        if self.shutdown_timeout < 0:
            raise UsageError(f"shutdown_timeout must be non-negative, not {self.shutdown_timeout}.")


def settings_of(config: Any) -> dict[str, Any]:
    """Gives the settings. Most fields have a flag's name, and an older torch's class lacks some."""
    settings = {flag.key: getattr(config, flag.key, None) for flag in TORCHRUN}
    conf = {key: str(value) for key, value in config.rdzv_configs.items() if value is not None}
    if config.rdzv_backend == "static" and not ("rank" in conf and config.rdzv_endpoint):
        raise UsageError('the static backend needs an rdzv_endpoint, and this node\'s rdzv_configs["rank"].')
    return settings | {
        "nnodes": f"{config.min_nodes}:{config.max_nodes}",
        "node_rank": conf.get("rank") if config.rdzv_backend == "static" else None,
        "rdzv_id": config.run_id,
        # No key that rankrun reads has a comma in its value.
        "rdzv_conf": ",".join(f"{key}={text}" for key, text in conf.items() if text and "," not in text),
        "numa_binding": _numa_mode(getattr(config, "numa_options", None), config.nproc_per_node),
        "logs_specs": None,
        **_logs(config.logs_specs),
    }


def program_of(command: str, args: Sequence[object]) -> tuple[dict[str, bool], list[str]]:
    """Gives the setting for the program's kind, and its words. This Python's programs can start warm."""
    words = list(map(str, args))
    if shutil.which(command) == sys.executable:
        first, *rest = (words[1:] if words[:1] == ["-u"] else words) or ["-"]
        if first in _PYTHON_FLAGS and rest:
            return {_PYTHON_FLAGS[first]: True}, rest
        if not first.startswith("-"):
            return {}, [first, *rest]
    return {"no_python": True}, [command, *words]


def _logs(specs: Any) -> dict[str, Any]:
    if specs is None:
        return {}
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    if getattr(type(specs), "reify", None) is not DefaultLogsSpecs.reify:
        raise UsageError(f"logs_specs is a {type(specs).__name__}, and must be torch's DefaultLogsSpecs.")
    return logs_specs.settings_of(specs)


def _numa_mode(options: Any, ranks: int) -> str | None:
    if options is None:
        return None
    mode = str(options.affinity_mode.value)
    if not options.should_fall_back_if_binding_fails:
        return mode
    from rankrun._cli.torchrun.numa import processors

    with contextlib.suppress(UsageError):
        if sys.platform == "linux" and len(processors(mode, os.environ, os.sched_getaffinity(0))) >= ranks:
            return mode
    return None
