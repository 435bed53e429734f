"""Hears of each optimizer's step, and tells the shapes that it trains.

torch's global hook would change what dynamo compiles, and miss the steps that it has compiled. So this wraps
each class's `step` where torch wraps it too. A step within a step, as ZeroRedundancyOptimizer and many
subclasses make, shows only in the frames above it. FSDP marks in private the parameters that it has cut up.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankrun._observers.insight.shims import eager

APPLIES_TO = "torch 2.7 to 2.16"


def after_each_step(callback: Callable[[Any], object], shortcut: eager.Shortcut | None = None) -> None:
    """Calls back with the outermost optimizer, once the program has loaded torch."""
    _wrap_steps(lambda step: eager.followed_by(step, _if_outermost(callback), shortcut=shortcut))


def before_each_step(callback: Callable[[Any], object]) -> None:
    """Likewise, before the step has changed anything. What the callback raises, the step raises."""
    _wrap_steps(lambda step: eager.preceded_by(step, _if_outermost(callback)))


def _if_outermost(callback: Callable[[Any], object]) -> Callable[..., None]:
    def stepped(optimizer: object, _: object = None) -> None:
        own = sys._getframe(eager.CALLER - 1)
        frame = own.f_back
        while frame and frame.f_code is not own.f_code:
            frame = frame.f_back
        if not frame:
            callback(optimizer)

    return stepped


def _wrap_steps(wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
    def patch(module: ModuleType) -> None:
        plain, kinds = module.Optimizer.profile_hook_step, [module.Optimizer]
        module.Optimizer.profile_hook_step = staticmethod(lambda step: wrap(plain(step)))
        for kind in kinds:  # a Python behind a wrapper may have made its optimizers already
            kinds += kind.__subclasses__()
            if _has_hooked_step(kind):
                kind.step = wrap(kind.step)

    eager.when_loaded("torch.optim", patch)


def may_step_within_itself(optimizer: object) -> bool:
    return sum(map(_has_hooked_step, type(optimizer).__mro__)) > 1


def parameters_of(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def whole_shape(parameter: Any) -> tuple[int, ...] | None:
    """Returns the shape that it has before it is sharded, or None if that is unknown."""
    return None if getattr(parameter, "_fsdp_flattened", False) else tuple(parameter.shape)


def _has_hooked_step(kind: type) -> bool:
    return getattr(vars(kind).get("step"), "hooked", False)
