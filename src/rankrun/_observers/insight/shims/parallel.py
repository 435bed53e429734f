"""Reads how a model is spread over the ranks, which DistributedDataParallel and FSDP keep to themselves.

It also hooks a parameter's gradient in a way that pickling and compiled autograd do not notice.
"""

import sys
from collections.abc import Callable
from typing import Any

from rankrun._observers.insight.shims import eager, optimizers

APPLIES_TO = "torch 2.6 to 2.16"

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook")  # torch's modules whose hooks give all ranks one result


def replicated(ddp: Any) -> dict[str, Any]:
    """Returns by name the parameters that it keeps equal."""
    ignored = {name.lstrip(".") for name in ddp.parameters_to_ignore}
    named = ddp.module.named_parameters()
    return {name: one for name, one in named if one.requires_grad and name not in ignored}


def has_stepped_alone(ddp: Any) -> bool:
    """Whether the program has asked that this step's gradients be not averaged. Ask at the step."""
    return not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)


def may_part(ddp: Any) -> bool:
    """Whether it has uneven inputs, or a way to communicate that need not give all ranks one gradient."""
    homes = (getattr(hook, "__module__", None) or "" for hook, _ in ddp._comm_hooks)
    return ddp._join_config.enable or not all(home.endswith(_AVERAGING_HOOKS) for home in homes)


def is_fully_sharded(parameters: list[Any]) -> bool:
    """Whether FSDP shards any of them. A DTensor does not say whether it is that or tensor parallelism."""
    if any(optimizers.whole_shape(one) is None or hasattr(one, "_param_infos") for one in parameters):
        return True
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    known = set(map(id, parameters))
    for module, reference in list(states.items()):
        state = reference() if callable(reference) else reference
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        is_spread = any(group and group.mesh_info.mesh.size() > 1 for group in groups)
        if is_spread and not known.isdisjoint(map(id, module.parameters())):
            return True
    return False


def own_part(tensor: Any) -> Any:
    """Returns what this rank has of a DTensor, with no collective, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def on_gradient(
    parameter: Any, callback: Callable[[Any], object], shortcut: eager.Shortcut | None = None
) -> Callable[[], object]:
    """Calls back with each gradient before it is accumulated or reduced. Returns what ends that."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and dynamo.counters.get("compiled_autograd"):  # it would compile the backward pass anew
        return lambda: None
    hook = eager.hook(callback, shortcut)
    vars(hook)["__torch_unserializable__"] = True  # or torch warns as it passes the parameter to a worker
    remove: Callable[[], object] = parameter.register_hook(hook).remove
    return remove
