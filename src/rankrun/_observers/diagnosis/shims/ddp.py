"""Asks each DistributedDataParallel model whether its last backward left it waiting for gradients.

torch says so itself only in the next forward, which a rank that is stuck never comes to. This calls the
private `_check_reducer_finalized`, and reads the numbers of the parameters from its error. It also reads
the variables of a constructor that is under way.
"""

import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from rankrun._rank.shims.reducer import models
from rankrun._rank.stack import is_rankruns, module_of, outwards

APPLIES_TO = "torch 2.6 to 2.16"

BACKWARD = ("_engine_run_backward", "backward")  # torch's functions, the first from 2.2 on
CHECK = "_verify_param_shape_across_processes"  # the function that raises if the ranks' models differ
_DDP = "torch.nn.parallel.distributed"
_NUMBERS = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


def unused_parameters() -> list[str] | None:
    """Returns their names, as far as they are known, or None if no model is waiting.

    It waits for any thread that `may_hold_its_lock`.
    """
    for model in list(models):
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError as error:
            return _names(model, str(error))
    return None


def may_hold_its_lock(innermost: FrameType) -> bool:
    """A Reducer is locked through a backward, and while a forward has the ranks agree on new buckets."""
    frames = list(outwards(innermost))
    # The Reducer's own collectives may call a hook of rankrun's.
    callers = [innermost, *(frame.f_back for frame in frames if is_rankruns(frame))]
    return _DDP in map(module_of, callers) or any(
        module_of(one).startswith("torch.autograd") for one in frames
    )


def being_wrapped(frames: Iterable[FrameType]) -> tuple[FrameType, Any, str] | None:
    """Finds DDP's constructor among the frames. Returns it, its group and its model's size in words."""
    for frame in frames:
        if (module_of(frame), frame.f_code.co_name) == (
            _DDP,
            "__init__",
        ):
            given = frame.f_locals
            if parameters := given.get("parameters"):
                count = sum(parameter.numel() for parameter in parameters)
                return (
                    frame,
                    given["self"].process_group,
                    f"{count:,} parameters in {len(parameters)} tensors",
                )
    return None


def _names(model: Any, error: str) -> list[str]:
    reduced = (
        name
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    )
    numbers = set(" ".join(_NUMBERS.findall(error)).split())
    return [name for number, name in enumerate(reduced) if str(number) in numbers]
