"""Asks each DistributedDataParallel model whether its last backward left it waiting for gradients.

torch says so itself only in the next forward, which a rank that is stuck never comes to. This calls the
private `_check_reducer_finalized`, and reads the numbers of the parameters from its error.
"""

import re
from typing import Any

from rankrun._rank.shims.reducer import models

APPLIES_TO = "torch 2.13"

BACKWARD = ("_engine_run_backward", "backward")  # torch's functions, the first from 2.2 on
_NUMBERS = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


def unused_parameters() -> list[str] | None:
    """Returns their names, as far as they are known, or None if no model is waiting.

    No thread may be in a backward, which holds the lock that this takes.
    """
    for model in list(models):
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError as error:
            return _names(model, str(error))
    return None


def _names(model: Any, error: str) -> list[str]:
    reduced = (
        name
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    )
    numbers = set(" ".join(_NUMBERS.findall(error)).split())
    return [name for number, name in enumerate(reduced) if str(number) in numbers]
