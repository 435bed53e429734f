"""What rankruns that join each other say, beside their ranks' status.

    relay         Candidate                      Ready       Started, ... Closed
    coordinator              Admitted    Assign         Go                         ReportPart, ... Over

Assign to Over repeats for each attempt.
"""

from typing import NamedTuple

from rankrun._model.ranks import RankSpec, World
from rankrun._wire.codec import DOWN, UP, message


@message(UP, crosses=True)
class Candidate(NamedTuple):
    """A node asks the coordinating one to take it in."""

    version: str
    name: str  # of the job
    setup: str  # the options that all nodes must share
    node_rank: int | None
    host: str
    ranks: int
    address: str  # its end of this connection
    # The rest is optional, so that a node with another protocol can still be told why it is refused.
    protocol: str = ""
    step: str = ""  # of Slurm, if this node is one of its tasks


@message(DOWN, crosses=True)
class Admitted(NamedTuple):
    refusal: str  # empty for a welcome
    late: bool = False  # the job is running without it


@message(DOWN, crosses=True)
class Assign(NamedTuple):
    """The node's part in the next attempt, from which its relay makes a Prepare with its own program."""

    attempt: int
    ranks: list[RankSpec]
    address: str  # at which the others reach it
    hash_seed: int


@message(DOWN, crosses=True)
class Go(NamedTuple):
    """All nodes are ready, so the relay is to send its Start."""

    world: World


@message(UP, crosses=True)
class Dropped(NamedTuple):
    """The node has lost its own agent."""

    why: str


@message(DOWN, crosses=True)
class Failing(NamedTuple):
    """The cause of a failure, ahead of an Over that has to wait for some ranks."""

    text: str


@message(DOWN, crosses=True)
class ReportPart(NamedTuple):
    """The next piece of the attempt's report as JSON, which may be longer than one message can be."""

    text: str


@message(DOWN, crosses=True)
class Over(NamedTuple):
    """The attempt has ended, and its report is whole."""

    text: str
    last: bool
