"""Starts this node's ranks as one local job, which may be only a part of the world."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from rankrun._driver.api import Outcome, RankPool
from rankrun._environ.network import is_loopback
from rankrun._launcher.calls import Dispatcher, report_of
from rankrun._model.options import Options
from rankrun._plan.options import checked
from rankrun.compat._fairseq.fields import Fields, Mismatch, machine_gpus
from rankrun.compat._fairseq.tasks import launched
from rankrun.compat._outer import replace_job_variables

_STORE = ("MASTER_ADDR", "MASTER_PORT")


def process_count(fields: Fields) -> int:
    first, size = fields.rank, fields.world_size
    usual = fields.gpus or max(size - first, 1)
    count = min(fields.count("distributed_num_procs", usual, lowest=1), size)
    # fairseq's config always holds a count, the machine's GPUs or 1, which says nothing of a run on CPU.
    if not fields.gpus and count == max(machine_gpus(), 1) < usual and not launched(os.environ):
        if _is_local(fields.method or ""):
            count = usual
        elif not first:
            warnings.warn(
                f"this starts {count} of {size} ranks, and waits for other machines to join at "
                f"{fields.method}. To start all here, set distributed_num_procs to {size}.",
                stacklevel=4,
            )
    if first + count > size:
        raise Mismatch(
            f"{count} ranks from distributed_rank {first} do not fit a distributed_world_size of {size}. "
            "Correct these, or set distributed_no_spawn for one rank a process."
        )
    return count


def _is_local(method: str) -> bool:
    """Whether the method names no host that another machine could reach."""
    host = os.environ.get("MASTER_ADDR") if method == "env://" else urlsplit(method).hostname
    return not host or host == "localhost" or is_loopback(host)


def spawn(cfg: Any, main: Callable[..., object], kwargs: dict[str, Any], *, inferred: bool) -> None:
    fields = Fields(cfg)
    first, count = fields.rank, process_count(fields)
    whole = count == fields.world_size
    # rankrun's own store stays on the loopback, and tells it who waits for whom.
    own_store = whole and (fields.method == "env://" or (inferred and not fields.port))
    store = {} if whole else {name: os.environ.get(name, "") for name in _STORE}
    # Ranks that wait for another node's may look deadlocked to a driver that sees only this one.
    verdict = "stop" if whole else "warn"
    options = checked(Options(count, standalone=True, preload="torch.distributed", on_deadlock=verdict))
    args = cfg, main, kwargs, "env://" if own_store else fields.method, store
    with RankPool() as pool:
        outcome, _ = Dispatcher(pool, options).run_function(None, _spawned, args, {})
    report_of(outcome if whole or outcome.report.status == "ok" else _renumbered(outcome, first))


def _spawned(
    cfg: Any, main: Callable[..., object], kwargs: dict[str, Any], method: str | None, store: dict[str, str]
) -> None:
    from rankrun.compat._fairseq import rank

    fields, index = Fields(cfg), int(os.environ["LOCAL_RANK"])
    fields.set(distributed_rank=fields.rank + index, device_id=index)
    if store:
        # rankrun's variables take this node for the world, and keep gloo on its loopback.
        place = {"RANK": fields.rank, "WORLD_SIZE": fields.world_size, "LOCAL_RANK": index}
        replace_job_variables({name: str(it) for name, it in {**store, **place}.items() if it != ""})
    rank.run(cfg, main, kwargs, method)


def _renumbered(failed: Outcome, first: int) -> Outcome:
    """Tells of the failure in the whole world's rank numbers."""
    blames = [
        blame._replace(cause=replace(blame.cause, ranks=[first + rank for rank in blame.cause.ranks]))
        for blame in failed.blames
    ]
    ranks = [replace(rank, rank=first + rank.rank) for rank in failed.report.ranks]
    report = replace(failed.report, causes=[blame.cause for blame in blames], ranks=ranks)
    failed = failed._replace(report=report, blames=blames)
    return failed._replace(text=failed.describe(max(rank.seconds or 0 for rank in ranks)))
