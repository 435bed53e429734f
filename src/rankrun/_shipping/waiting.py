"""Records the copies on nodes whose outputs have not all come back, so that `rankrun fetch` finds them."""

import contextlib
import os
import time
from typing import Any, NamedTuple

from rankrun._records.state import state_folder
from rankrun._shipping.entries import listing_of, load, save, short_digest

# The options that say how a node is reached. None of them holds a variable's value.
REACHING = ("via", "cmd", "python", "envfile", "image", "node_timeout", "local_addr")
_MOST_JOBS = 100


class WaitingCopy(NamedTuple):
    root: str
    cwd: str  # against which the options' paths count
    folder: str
    host: str  # the node's name in the job
    via: str
    way_back: str  # what the transport takes for a host, to reach the same files
    options: dict[str, Any]
    jobs: list[str]  # that ran in it, the latest last
    place: int = 0  # among the job's nodes
    time: float = 0.0


def note(copy: WaitingCopy) -> None:
    """Raises OSError."""
    jobs = list(dict.fromkeys([*load(_file(copy)).get("jobs", ()), *copy.jobs]))[-_MOST_JOBS:]
    save(_file(copy), copy._replace(jobs=jobs, time=time.time())._asdict())


def forget(copy: WaitingCopy) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_file(copy))


def waiting_copies() -> list[WaitingCopy]:
    """Lists them, the oldest first. Raises OSError."""
    records = (
        load(found.path) for found in listing_of(state_folder("unfetched")) if found.name[-5:] == ".json"
    )
    return sorted((WaitingCopy(**record) for record in records if record), key=lambda copy: copy.time)


def _file(copy: WaitingCopy) -> str:
    return os.path.join(state_folder("unfetched"), short_digest(copy.way_back, copy.folder) + ".json")
