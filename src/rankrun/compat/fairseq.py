"""Stands in for the start-up functions of fairseq.distributed.utils.

Each takes fairseq's whole config, its `distributed_training` section, or a flat namespace. A field that is
missing has fairseq's default. `python -m rankrun.compat fairseq-train` puts them in place with no edit.
"""

from collections.abc import Callable
from typing import Any

from rankrun._base.errors import UsageError
from rankrun.compat._fairseq import infer as _infer
from rankrun.compat._fairseq.fields import Fields as _Fields

__all__ = ["call_main", "distributed_init", "infer_init_method"]


def infer_init_method(cfg: Any, force_distributed: bool = False) -> None:
    """Fill in the init method, world size, rank and device from whatever launched this process."""
    _infer.infer(_Fields(cfg), force_distributed)


def distributed_init(cfg: Any) -> int:
    """Start torch's process group from the fields, and return this process's rank."""
    fields = _settled(cfg)
    if fields.method is None:
        raise UsageError(
            "there is no init method, and no launcher to infer one from. Set distributed_init_method to "
            "tcp://HOST:PORT or file:///PATH, or start under rankrun, torchrun, srun or mpirun."
        )
    from rankrun.compat._fairseq import rank

    return rank.join(fields, fields.method)


def call_main(cfg: Any, main: Callable[..., object], **kwargs: Any) -> None:
    """Call `main(cfg, **kwargs)` on each of this process's ranks, with the group started.

    A spawned rank's failure raises rankrun.JobFailed, with the rank and its traceback.
    """
    inferred = _Fields(cfg).method is None
    fields = _settled(cfg, spawning=True)
    if fields.method is None:
        main(cfg, **kwargs)
    elif fields.get("distributed_no_spawn"):
        from rankrun.compat._fairseq import rank

        rank.run(cfg, main, kwargs, fields.method)
    else:
        from rankrun.compat._fairseq.spawn import spawn

        spawn(cfg, main, kwargs, inferred=inferred)


def _settled(cfg: Any, *, spawning: bool = False) -> _Fields:
    fields = _Fields(cfg)
    if fields.general("tpu") or int(fields.general("model_parallel_size") or 1) > 1:
        what = "tpu" if fields.general("tpu") else "model_parallel_size above 1"
        raise UsageError(f"{what} is not supported. Keep fairseq's own start-up for it.")
    fields.complete()
    if spawning and fields.method is None:
        _infer.infer(fields, force=False)
    else:
        _infer.follow_launcher(fields)
    return fields
