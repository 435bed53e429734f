"""Taps one small gradient of a model's first layer, which a NaN reaches on its way back."""

from collections.abc import Callable
from itertools import islice
from math import isfinite
from typing import Any

from rankrun._observers.insight.shims import optimizers, parallel
from rankrun._observers.insight.shims.spies import GATE
from rankrun._observers.insight.training.attention import Attention
from rankrun._observers.insight.training.tensors import readable, sample, torch

_SMALL = 1 << 14  # elements of a gradient that is read whole


def tap(
    parameters: list[Any], attention: Attention, callback: Callable[[Any], object]
) -> Callable[[], object]:
    """Calls back with that gradient, unless it is finite and nobody attends. Returns what ends this."""
    # A shard's gradient has been reduced by the time that it is seen.
    whole = (one for one in parameters if type(one) is torch.nn.Parameter and optimizers.whole_shape(one))
    trained = (one for one in whole if one.requires_grad and one.is_floating_point())
    if not (first := list(islice((one for one in trained if readable(one) is not None), 4))):
        return lambda: None
    probed = next((one for one in first if one.dim() == 1), min(first, key=torch.numel))
    is_small = probed.numel() <= _SMALL

    def is_fine(gradient: Any) -> bool:
        attention.has_gradient |= is_small  # a sample could miss the rows of an embedding that were used
        return is_small and not GATE.is_open and gradient.is_cpu and isfinite(gradient.sum().item())

    def arrived(gradient: Any) -> None:
        if not gradient.is_sparse:
            callback(gradient if is_small else sample(gradient, _SMALL))

    return parallel.on_gradient(probed, arrived, is_fine)
