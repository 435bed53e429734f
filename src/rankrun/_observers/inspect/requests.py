"""What the commands ask a job's driver. Agents and ranks are spared these."""

from typing import Any, NamedTuple

from rankrun._wire.codec import ASIDE, message


@message(ASIDE)
class AskRanks(NamedTuple):
    """From `rankrun ps`. The answer has the job's state, and a row for each rank."""


@message(ASIDE)
class AskTop(NamedTuple):
    """From `rankrun top`. The answer has those rows with progress and GPUs, and the findings so far."""


@message(ASIDE)
class AskStacks(NamedTuple):
    """From `rankrun stacks`. The answer lists the places at which ranks are."""

    native: bool


@message(ASIDE)
class AskStop(NamedTuple):
    """From `rankrun stop`. After the answer, the connection closes when the ranks are gone."""

    force: bool


@message(ASIDE)
class Answer(NamedTuple):
    """Beats come before it, for as long as ranks are being heard from."""

    data: Any
