"""What ranks say about their training. No value of a tensor is in it, only checksums."""

from typing import NamedTuple

from rankrun._wire.codec import DOWN, UP, message

PLACES = ("input", "loss", "gradient", "input, loss or gradient")  # in the order in which a NaN spreads
DIGITS = 4  # of each parameter's checksum


@message(UP, crosses=True)
class Fingerprint(NamedTuple):
    """One iteration of one model. What is unknown, or must not be compared, is empty."""

    rank: int
    model: str  # equal on the ranks that may be replicas
    size: int  # how many those can be
    iteration: int  # of this model, which the steps of others do not shift
    step: int
    wrapper: str  # "used" or "bypassed" for DistributedDataParallel
    parameters: str  # a checksum for each, as they were in the backward pass
    names: list[str]  # of those, from one of the ranks
    local: str  # of the loss and a gradient, before any all-reduce
    reduced: str  # of the gradients at the step, for a model without a wrapper
    batch: str
    is_random: bool  # the forward pass drew from a generator, so equal batches need not give equal losses


@message(DOWN, crosses=True)
class AskNonFinite(NamedTuple):
    """Asks each rank for its NonFinite."""

    is_failing: bool  # so it may also look at its last batch, and wait a moment for its GPU


@message(UP, crosses=True)
class NonFinite(NamedTuple):
    """Where the latest run of steps with such a value began. It comes unasked if it has done harm."""

    rank: int
    step: int = -1  # -1 if there is none
    turn: int = 0  # orders the ranks' steps, even if one of them also trains a model of its own
    place: int = 0  # an index into PLACES
    did_harm: bool = False  # a parameter has become NaN


@message(UP, crosses=True)
class RepeatedOrder(NamedTuple):
    """A training epoch has had the order of the last, although its sampler shuffles."""

    rank: int
    step: int  # the epoch's first
    has_set_epoch: bool  # the sampler has that method
