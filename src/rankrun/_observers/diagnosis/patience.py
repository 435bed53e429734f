"""Implements rankrun.patience(), by which a program says that a long silence is no stall."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rankrun._base.errors import UsageError
from rankrun._base.numbers import is_seconds
from rankrun._observers.diagnosis.messages import Patience
from rankrun._rank.link import AgentLink

_LONGEST = 1e9
_deadlines: list[float] = []  # one for each block that is open, in any thread


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Keep the job's stall clock at zero during a block, for `seconds` at most.

    One rank's call covers all ranks that wait for it. It puts off the stall note and --hang-timeout,
    but neither --timeout nor a proven deadlock. Outside a rankrun job it does nothing.
    """
    if not is_seconds(seconds, zero=True):
        raise UsageError(f"patience takes a number of seconds, 0 or more, not {seconds!r}.")
    deadline = time.monotonic() + min(seconds, _LONGEST)
    _deadlines.append(deadline)
    try:
        _announce()
        yield
    finally:
        _deadlines.remove(deadline)
        _announce()


def _announce() -> None:
    """Tells the driver how long the most patient of the open blocks has left."""
    if link := AgentLink.current:
        now = time.monotonic()
        link.send(Patience(link.rank, max([now, *_deadlines]) - now))
