"""The messages between an agent and a template, which answers one request at a time.

agent      Preload               Fork
template            Preloaded          Forked
"""

from typing import NamedTuple

from rankrun._model.program import PreloadPlan, Program
from rankrun._wire.codec import ASIDE, message
from rankrun._wire.messages import NotPreloaded

# A template's verdicts. After any of the last three it ends.
READY = "ready"  # to fork ranks
BRANCH = "branch"  # it is for its branches to go on
AGAIN = "again"  # this branch has done a wrong import, and a new one will not
ANEW = "anew"  # likewise, but the trunk must be replaced too
COLD = "cold"  # no fork can pass for a rank


class RankStart(NamedTuple):
    args: list[str]
    variables: dict[str, str]  # beside those that all ranks of the node have


@message(ASIDE)
class Preload(NamedTuple):
    plan: PreloadPlan
    program: Program
    cwd: str
    env: dict[str, str]
    parts: list[str]  # the observers' modules for a rank
    rank: RankStart  # one of those that the template is to serve
    has_peers: bool  # on this node
    is_uneven: bool  # they have other arguments or CPUs, or other values of variables that are not a rank's
    differing: list[str]  # the variables in which they differ
    job: int  # counts the agent's attempts
    visit: int  # counts the commands of an agent that is kept, and is 0 for any other


@message(ASIDE)
class Preloaded(NamedTuple):
    verdict: str
    depends: dict[str, str | None] | None = None  # a branch serves the ranks that have these variables
    left_out: NotPreloaded | None = None
    why: str = ""  # for COLD
    holds: list[str] = []  # noqa: RUF012  (its largest packages)


@message(ASIDE)
class Fork(NamedTuple):
    """Comes with one control socket for each rank, or for each branch."""

    last: bool
    branch: bool = False
    standby: bool = False  # the next fork is a restart, which must be quick and may be days away


@message(ASIDE)
class Forked(NamedTuple):
    pids: list[int]
    error: str
