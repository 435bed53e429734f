"""Replaces torch's ways to start ranks with their adapters, in this process, as torch's modules are imported.

An installed package, such as Accelerate, has torch's names in its source, and no setting for others.
Nothing is imported ahead, so a program can still set variables before torch reads them.
"""

from functools import partial
from importlib import import_module
from types import ModuleType

from rankrun._rank.loading import when_loaded

APPLIES_TO = "torch 2.6 to 2.13"

# Each of torch's modules has the adapter for the names that it defines. Others import them from there.
# LaunchConfig stays torch's, which elastic_launch takes too.
_REPLACED = {
    "torch.distributed.run": ("torchrun", ["get_args_parser", "parse_args", "run", "main"]),
    "fairseq.distributed.utils": ("fairseq", ["call_main", "distributed_init", "infer_init_method"]),
    "torch.distributed.launcher.api": ("torchrun", ["elastic_launch"]),
}


def replace_launchers() -> None:
    """Call it before torch is imported."""
    for module, (adapter, names) in _REPLACED.items():
        when_loaded(module, partial(_replace, adapter, names))


def _replace(adapter: str, names: list[str], module: ModuleType) -> None:
    ours = import_module(f"rankrun.compat.{adapter}")
    for name in names:
        setattr(module, name, getattr(ours, name))
