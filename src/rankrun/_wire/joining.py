"""What rankruns that join each other say, beside their ranks' status. Nothing here is code."""

from typing import NamedTuple

from rankrun._wire.codec import message


@message
class Candidate(NamedTuple):
    """A node asks the coordinating one to take it in."""

    version: str
    name: str  # of the job
    setup: str  # the options that all nodes must share
    node_rank: int | None
    host: str
    ranks: int
    address: str  # its end of this connection


@message
class Admitted(NamedTuple):
    refusal: str  # empty for a welcome
    late: bool = False  # the job is running without it


@message
class Round(NamedTuple):
    """In place of Prepare: the node's part in the next attempt."""

    ranks: list[int]
    local_ranks: list[int]
    local_size: int
    node_rank: int
    address: str  # at which the others reach it
    hash_seed: int


@message
class Go(NamedTuple):
    """In place of Start."""

    run_id: str
    attempt: int
    max_restarts: int
    size: int
    node_count: int
    master_addr: str
    master_port: int
    endpoints: list[str]


@message
class Expired(NamedTuple):
    """The node's own --timeout has run out."""


@message
class Dropped(NamedTuple):
    """The node has lost its own agent."""

    why: str


@message
class Failing(NamedTuple):
    """The cause of a failure, ahead of an Over that has to wait for some ranks."""

    text: str


@message
class Over(NamedTuple):
    """How an attempt ended."""

    report: str  # as JSON
    text: str
    last: bool
