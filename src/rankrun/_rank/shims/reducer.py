"""Averts a deadlock in torch that the commonest DDP script meets, and forked ranks meet often.

When main() returns after destroy_process_group(), the model's Reducer holds the last reference to the
group. Its destructor joins gloo's threads without releasing the GIL, which one of them may be waiting
for. The group's own Python object does release it, so here that object is made to outlive the Reducer.
"""

import sys
import weakref
from typing import Any


def outlive_reducers() -> None:
    """Call once torch.distributed has loaded its native part."""
    native: Any = sys.modules.get("torch._C._distributed_c10d")
    if not hasattr(native, "Reducer"):
        return
    construct = native.Reducer.__init__

    def __init__(reducer: object, *args: object, **kwargs: object) -> None:
        construct(reducer, *args, **kwargs)
        groups = [item for item in (*args, *kwargs.values()) if isinstance(item, native.ProcessGroup)]
        weakref.finalize(reducer, groups.clear).atexit = False

    native.Reducer.__init__ = __init__
