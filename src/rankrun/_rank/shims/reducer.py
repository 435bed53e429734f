"""Wraps the constructor of torch's Reducer, to avert a deadlock that the commonest DDP script can meet.

When main() returns after destroy_process_group(), the model's Reducer holds the last reference to the
group. Its destructor joins gloo's threads without releasing the GIL, which one of them may be waiting
for. Forked ranks meet that often. The group's own Python object does release the GIL, so here that object
is made to outlive the Reducer. Before torch 2.8 it takes older_gloo.py for that.

It also lists the models, which torch does not, by the `self` of the method that makes the Reducer.
"""

import sys
import weakref
from typing import Any

APPLIES_TO = "torch 2.6 to 2.14"

models: weakref.WeakSet[Any] = weakref.WeakSet()  # each DistributedDataParallel


def outlive_reducers() -> None:
    """Makes each group outlive the Reducers that use it. torch.distributed must be loaded."""
    native: Any = sys.modules.get("torch._C._distributed_c10d")
    if not hasattr(native, "Reducer"):
        return
    construct = native.Reducer.__init__

    def __init__(reducer: object, *args: object, **kwargs: object) -> None:
        construct(reducer, *args, **kwargs)
        groups = [item for item in (*args, *kwargs.values()) if isinstance(item, native.ProcessGroup)]
        weakref.finalize(reducer, groups.clear).atexit = False
        if isinstance(model := sys._getframe(1).f_locals.get("self"), sys.modules["torch"].nn.Module):
            models.add(model)

    native.Reducer.__init__ = __init__
