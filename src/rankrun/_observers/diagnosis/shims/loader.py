"""Tells which batch a thread is waiting for.

A DataLoader that waits for its workers wakes every few seconds to check on them, which would pass for
progress. This reads the private count of its iterator, from the variables of `_next_data`.
"""

from itertools import islice
from types import FrameType

from rankrun._rank.stack import module_of, outwards

APPLIES_TO = "torch 2.6 to 2.16"

_DEEPEST = 10  # frames of the queue and of the loader itself


def awaited_batch(frame: FrameType) -> tuple[int, int] | None:
    """Returns something that differs for each batch of each epoch, or None outside such a wait."""
    for one in islice(outwards(frame), _DEEPEST):
        if (one.f_code.co_name, module_of(one)) == ("_next_data", "torch.utils.data.dataloader"):
            batches = one.f_locals.get("self")
            if hasattr(batches, "_workers"):
                return batches._base_seed, batches._num_yielded  # type: ignore[union-attr]
    return None
