"""The messages between an agent and its template, which answers one request at a time.

agent      Preload or Review               Fork
template                       Preloaded          Forked
"""

from typing import NamedTuple

from rankrun._model.program import PreloadPlan, Program
from rankrun._wire.codec import ASIDE, message


@message(ASIDE)
class Preload(NamedTuple):
    preload: PreloadPlan
    program: Program
    cwd: str
    parts: list[str]  # the observers' modules for a rank
    lasting: bool = False  # it will be reviewed, and must remember what it depends on


@message(ASIDE)
class Preloaded(NamedTuple):
    steps: int  # how many were done and left the template fit to fork
    problem: str
    culprits: dict[str, str] | None = None  # the parts of the step at fault, such as files, with each problem


@message(ASIDE)
class Review(NamedTuple):
    """Asks a kept template whether a new one would be any different. The answer is a Preloaded."""

    program: Program
    cwd: str
    env: dict[str, str]  # which it takes on, if it is still fit


@message(ASIDE)
class Fork(NamedTuple):
    """Comes with one control socket for each rank, or for a branch: another template."""

    last: bool
    branch: bool = False
    standby: bool = False  # the next fork is a restart, which must be quick and may be days away


@message(ASIDE)
class Forked(NamedTuple):
    pids: list[int]
    error: str
