"""Checks a job's options, so that every front door refuses a bad one in the same words."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds, is_whole
from rankrun._model.frameworks import FRAMEWORKS
from rankrun._model.options import COUNTED_BY_NODE, Options, flag
from rankrun._model.plan import MAX_RANKS

VIAS = ("local", "ssh", "slurm", "mpi", "queue")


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
