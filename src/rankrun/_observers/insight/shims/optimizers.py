"""Hears of each optimizer's step, and tells the shapes that it trains.

torch's global hook is public. But it is also called for a step within a step, as ZeroRedundancyOptimizer and
many subclasses make, which only the frames above it show. And FSDP marks in private the parameters that it
has cut into pieces of any size.
"""

import sys
from collections.abc import Callable
from typing import Any

from rankrun._observers.insight.shims import eager

APPLIES_TO = "torch 2.6 to 2.13"


def after_each_step(callback: Callable[[Any], object]) -> None:
    """Calls back with the outermost optimizer. Call this early, since a later hook makes dynamo recompile."""

    def stepped(optimizer: object, *_: object) -> None:
        caller = sys._getframe(2)
        frame = caller.f_back
        while frame and frame.f_code is not caller.f_code:
            frame = frame.f_back
        if not frame:
            callback(optimizer)

    def register(_: object) -> None:
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(eager.hook(stepped))

    eager.when_loaded("torch.optim", register)


def parameters_of(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def whole_shape(parameter: Any) -> tuple[int, ...] | None:
    """Returns the shape that it has before it is sharded, or None if that is unknown."""
    return None if getattr(parameter, "_fsdp_flattened", False) else tuple(parameter.shape)
