"""What a driver asks of a node about the project, and the answers. They travel inside Cargo.

    driver          node
    Compare         Compared                              only where it has a folder at the project's path
    OpenCopy        Opened
    Supply          Wanted      then the driver's Bytes, and the node's Supplied
    ListChanges     Changed
    Wanted          Bytes ... Finished
    Confirm         Finished

Trouble may stand for any answer. Lists of files are the payload, as JSON, since a header has a limit.
"""

from typing import NamedTuple

from rankrun._wire.codec import ASIDE, message


@message(ASIDE)
class Compare(NamedTuple):
    """Asks whether the node's own folder has the entries in the payload."""

    root: str
    key: str  # names the project, on any node
    script: list[str]  # the path and version of one that lies outside the project, or nothing
    ignored: list[str]  # the modules and folders that the driver has besides


@message(ASIDE)
class Compared(NamedTuple):
    difference: str  # a path that it lacks or has in another version; empty if there is none


@message(ASIDE)
class OpenCopy(NamedTuple):
    key: str
    name: str  # of the project's folder
    token: str  # the same for all nodes of a driver, so that those with one home take one copy
    folder: str = ""  # an earlier job's copy, which is only to be fetched from


@message(ASIDE)
class Opened(NamedTuple):
    folder: str  # empty if the one asked for is gone
    claim: str  # equal for the nodes that see the same copy
    unfetched: bool
    is_new: bool


@message(ASIDE)
class Supply(NamedTuple):
    """Has the copy take on the entries in the payload."""

    host: str  # the node's name in the job
    job: str
    own_folder: str  # the project's path, if the node has other files there
    script: list[str]  # as in Compare
    ignored: list[str]  # likewise


@message(ASIDE)
class Wanted(NamedTuple):
    """The payload lists a path, an offset and a size for each file. Their bytes follow, end to end."""


@message(ASIDE)
class Bytes(NamedTuple):
    pass


@message(ASIDE)
class Supplied(NamedTuple):
    unsteady: list[str]  # these changed as they were sent, so nothing was taken on
    set_aside: list[str]
    own: list[str]  # unfetched files that stay in place of the driver's
    linked: list[str]  # paths that lead into the node's own folder


@message(ASIDE)
class ListChanges(NamedTuple):
    pass


@message(ASIDE)
class Changed(NamedTuple):
    """The payload has each entry that the ranks made or changed, with the version that it replaced."""

    in_use: bool  # another job may still write there
    outside: list[str]  # what lies beside the copy, and cannot come back


@message(ASIDE)
class Confirm(NamedTuple):
    """The payload has the version of each path that has come back."""

    is_all: bool


@message(ASIDE)
class Finished(NamedTuple):
    pass


@message(ASIDE)
class Trouble(NamedTuple):
    why: str  # a clause, with the cure
